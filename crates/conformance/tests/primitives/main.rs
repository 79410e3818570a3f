//! Every primitive, on every back end and scope, against plain `f64` arithmetic, at odd, empty and large sizes.
//!
//! For a simulated device, `TENSTOW_TEST_SMALL=buffers`, `textures` or `discrete` runs only that target, without the
//! large sizes. The first two have the mobile family of kernels.
//! `cuda` runs on two cards of the stand-in driver. `TENSTOW_TEST_DEVICE=cuda` runs all sizes on a real card.

mod attention;
#[path = "../common/mod.rs"]
mod common;
mod harness;
mod kv_append;
mod launches;
mod products;
mod recurrent;
mod windows;

use tenstow_compiler::{Arithmetic, Builder, Tensor};
use tenstow_core::DType;
use tenstow_core::primitive::{Binary, RandomStream, Reduction, Unary};
use tenstow_ir::dim::Dim;

use crate::harness::{Array, array, check, floats, sizes};
use crate::windows::through_window;

#[test]
fn map_of_float_functions() {
    type Plain = fn(f64) -> f64;
    let functions: [(Unary, Plain); 14] = [
        (Unary::Expm1, f64::exp_m1),
        (Unary::Log1p, f64::ln_1p),
        (Unary::Neg, |x| -x),
        (Unary::Abs, f64::abs),
        (Unary::Sign, |x| f64::from(x > 0.0) - f64::from(x < 0.0)),
        (Unary::Round, f64::round_ties_even),
        (Unary::Floor, f64::floor),
        (Unary::Exp, f64::exp),
        (Unary::Tanh, f64::tanh),
        (Unary::Asin, f64::asin),
        (Unary::Softplus, |x| x.exp().ln_1p()),
        (Unary::Silu, |x| x / (1.0 + (-x).exp())),
        (Unary::HardSwish, |x| x * (x / 6.0 + 0.5)),
        (Unary::GeluTanh, |x| 0.5 * x * (1.0 + (0.797_884_560_802_865_4 * (x + 0.044_715 * x.powi(3))).tanh())),
    ];
    for dtype in [DType::F32, DType::F64] {
        for &shape in sizes(&[&[3, 37][..], &[0, 5], &[300, 1001]]) {
            let x = array(dtype, shape);
            let sum = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
                functions.iter().try_fold(x.clone(), |sum, &(op, _)| {
                    graph.unary(op, &x).and_then(|y| graph.binary(Binary::Add, &sum, &y))
                })
            };
            check(("map", false), [&x], sum, shape, |at| {
                x.at(at) + functions.iter().map(|(_, plain)| plain(x.at(at))).sum::<f64>()
            });
        }
    }
}

#[test]
fn map_of_integers_and_half_floats_with_broadcasting() {
    for dtype in [DType::I8, DType::U16, DType::I32, DType::I64, DType::U64, DType::F16, DType::BF16] {
        let (a, b) = (array(dtype, &[2, 1, 35]), array(dtype, &[9, 1]));
        let body = |graph: &mut Builder<'_>, [a, b]: [Tensor; 2]| {
            let (less, larger) = (graph.binary(Binary::Less, &a, &b)?, graph.binary(Binary::Max, &a, &b)?);
            let size = graph.unary(Unary::Abs, &b).and_then(|size| graph.binary_with(Binary::Add, &size, 1))?;
            let (quotient, rest) = (graph.binary(Binary::Div, &a, &size)?, graph.binary(Binary::Mod, &a, &size)?);
            graph.select(&less, &quotient, &rest).and_then(|chosen| graph.binary(Binary::Mul, &chosen, &larger))
        };
        check(("map", false), [&a, &b], body, &[2, 9, 35], |at| {
            let (a, b, size) = (a.at(at), b.at(at), b.at(at).abs() + 1.0);
            let quotient = if dtype.is_float() { a / size } else { (a / size).trunc() };
            a.max(b) * if a < b { quotient } else { a.rem_euclid(size) }
        });
    }
}

#[test]
fn map_between_windows_in_both_texture_formats() {
    for dtype in [DType::F32, DType::F16] {
        for &shape in sizes(&[&[2, 7, 5, 3][..], &[1, 6, 11], &[0, 4, 2, 2], &[2, 66, 40, 41]]) {
            let (x, gain) = (floats(shape), floats(&[&shape[1..2], &vec![1; shape.len() - 2]].concat()));
            let body = |graph: &mut Builder<'_>, [x, gain]: [Tensor; 2]| {
                let scaled = through_window(graph, &x).and_then(|x| graph.binary(Binary::Mul, &x, &gain))?;
                // It has three readers, so it is stored, and one of them needs it in a buffer.
                graph.set_name("a cast of its own, which must round");
                let stored = graph.cast(&scaled, dtype)?;
                let (pooled, most) = (through_window(graph, &stored)?, graph.reduce(Reduction::Max, &stored, &[1])?);
                let sum = graph.binary(Binary::Add, &pooled, &stored)?;
                through_window(graph, &sum).and_then(|sum| graph.binary(Binary::Sub, &sum, &most))
            };
            let scaled = |at: &[usize]| x.at(at) * gain.at(at);
            let most = |at: &[usize]| {
                (0..shape[1]).map(|channel| scaled(&[&[at[0], channel], &at[2..]].concat())).fold(f64::MIN, f64::max)
            };
            check(("map", true), [&x, &gain], body, shape, |at| 2.0 * scaled(at) - most(at));
        }
    }
}

#[test]
fn copy_of_every_element_size() {
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        for &[rows, columns] in sizes(&[[7, 19], [0, 3], [401, 300]]) {
            let x = array(dtype, &[rows, columns]);
            let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
                let reversed = graph.slice(&x, 1, &Dim::from(columns - 1), &columns.into(), -1)?;
                Ok(graph.concat(&[x, reversed], 1)?.permute([1, 0]))
            };
            check(("copy", false), [&x], body, &[2 * columns, rows], |at| {
                x.at(&[at[1], at[0].min(2 * columns - 1 - at[0])])
            });
        }
    }
}

#[test]
fn copy_that_turns_a_narrow_matrix() {
    for &[long, short] in sizes(&[[16, 2], [37, 3], [21, 4], [19, 5], [50_001, 3]]) {
        for [rows, columns] in [[long, short], [short, long]] {
            let x = floats(&[2, rows, columns]);
            let body = |_: &mut Builder<'_>, [x]: [Tensor; 1]| Ok(x.move_axis(2, 1));
            check(("copy", false), [&x], body, &[2, columns, rows], |at| x.at(&[at[0], at[2], at[1]]));
        }
    }
}

#[test]
fn map_of_inputs_that_lie_in_different_orders() {
    for &[rows, columns] in sizes(&[[8, 33], [40, 9], [300, 257]]) {
        let (x, y, z) = (floats(&[columns, 3, rows]), floats(&[3, rows, columns]), array(DType::I8, &[columns, rows]));
        let body = |graph: &mut Builder<'_>, [x, y, z]: [Tensor; 3]| {
            graph.eval(y - z.permute([1, 0]).to(DType::F32) * x.permute([1, 2, 0]))
        };
        check(("map", false), [&x, &y, &z], body, &[3, rows, columns], |at| {
            y.at(at) - x.at(&[at[2], at[0], at[1]]) * z.at(&[at[2], at[1]])
        });
    }
}

#[test]
fn dims_and_iota() {
    for &length in sizes(&[5, 0, 70_001]) {
        let x = Array { dynamic: true, ..floats(&[length]) };
        check(("iota", false), [&x], |graph, [x]| graph.iota(&x.shape()[0]), &[length], |at| at[0] as f64);
        let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
            graph.tensor_of_dims(&[&x.shape()[0] * -(1 << 30), Dim::of(3)], &[2], DType::I64)
        };
        check(("dims", false), [&x], body, &[2], |at| [length as f64 * -f64::from(1 << 30), 3.0][at[0]]);
    }
}

#[test]
fn gather_along_any_axis_and_from_a_packed_table() {
    for (&count, index_type) in sizes(&[5, 0, 3000]).iter().zip([DType::I32, DType::I64, DType::I64]) {
        let (table, indices) = (floats(&[3, 9, 7]), array(index_type, &[count, 2]));
        let row = |at: &[usize]| indices.at(at).rem_euclid(9.0) as usize;
        let along = |graph: &mut Builder<'_>, [table, indices]: [Tensor; 2]| graph.gather(&table, &indices, 1);
        check(("gather", false), [&table, &indices], along, &[3, count, 2, 7], |at| {
            table.at(&[at[0], row(&at[1..3]), at[3]])
        });

        let square = array(DType::I16, &[9, 9]);
        let pairs = |graph: &mut Builder<'_>, [table, indices]: [Tensor; 2]| graph.gather_tuples(&table, &indices, 0);
        check(("gather", false), [&square, &indices], pairs, &[count], |at| {
            square.at(&[row(&[at[0], 0]), row(&[at[0], 1])])
        });

        let tied = floats(&[9, 6]).constant(true);
        let project = |graph: &mut Builder<'_>, [table, indices]: [Tensor; 2]| {
            graph.gather(&table, &indices, 0).and_then(|rows| graph.matmul(&rows, &table.permute([1, 0])))
        };
        let expected = |at: &[usize]| (0..6).map(|k| tied.at(&[row(&at[..2]), k]) * tied.at(&[at[2], k])).sum();
        check(("gather", false), [&tied, &indices], project, &[count, 2, 9], expected);
    }
}

#[test]
fn scatter_replaces_or_combines() {
    for (dtype, index_type) in [(DType::F32, DType::I64), (DType::I16, DType::I32)] {
        for &[count, width] in sizes(&[[13, 1], [5, 7], [0, 3], [40, 300]]) {
            let (table, updates) = (array(dtype, &[2, 9, width]), array(dtype, &[2, count, width]));
            for combine in [Some(Binary::Add), Some(Binary::Max), None] {
                // Replacing needs distinct indices.
                let used = if combine.is_some() { count } else { count.min(9) };
                let mut indices = array(index_type, &[2, count, 1]);
                if combine.is_none() {
                    indices.values = (0..2 * count).map(|index| (index * 4 % 9) as f64 - 8.0).collect();
                }
                let body = |graph: &mut Builder<'_>, [table, indices, updates]: [Tensor; 3]| {
                    // The negation gives it a table to overwrite.
                    let table = if width == 7 { graph.eval(-(-table))? } else { table };
                    let [indices, updates] = [indices, updates].map(|all| all.narrow(1, &Dim::ZERO, &used.into()));
                    graph.scatter_tuples([&table, &indices, &updates], 1, combine)
                };
                check(("scatter", false), [&table, &indices, &updates], body, &[2, 9, width], |at| {
                    let hits = (0..used).filter(|&row| indices.at(&[at[0], row, 0]).rem_euclid(9.0) == at[1] as f64);
                    hits.map(|row| updates.at(&[at[0], row, at[2]])).fold(table.at(at), |old, new| match combine {
                        Some(Binary::Add) => old + new,
                        Some(_) => old.max(new),
                        None => new,
                    })
                });
            }
        }
    }
}

#[test]
fn sort_is_stable_and_puts_nan_last() {
    for (dtype, descending) in [(DType::F32, true), (DType::F16, false), (DType::I64, false), (DType::U8, true)] {
        for &[length, wanted] in sizes(&[[1, 1], [37, 37], [11, 4], [5, 0], [5003, 70]]) {
            let mut x = array(dtype, &[length, 3]);
            x.values.iter_mut().skip(2).step_by(101).filter(|_| dtype.is_float()).for_each(|value| *value = f64::NAN);
            let sorted = [0, 1, 2].map(|column| {
                let mut order: Vec<_> = (0..length).map(|row| (x.at(&[row, column]), row)).collect();
                order.sort_by(|a, b| if descending { b.0.total_cmp(&a.0) } else { a.0.total_cmp(&b.0) });
                order
            });
            let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| graph.sort(&x, 0, &wanted.into(), descending);
            check(("sort", false), [&x], body, &[wanted, 3], |at| sorted[at[1]][at[0]].1 as f64);
        }
    }
}

#[test]
fn blend_skips_indices_outside_the_table() {
    for &[count, taps, width] in sizes(&[[5, 2, 1], [3, 4, 37], [0, 2, 3], [4, 0, 3], [301, 3, 200]]) {
        let (table, indices) = (floats(&[2, 7, width]), array(DType::I32, &[count, taps]));
        let weights = floats(&[2, count, taps]);
        let body =
            |graph: &mut Builder<'_>, [table, indices, weights]: [Tensor; 3]| graph.blend(&table, &indices, &weights);
        check(("blend", false), [&table, &indices, &weights], body, &[2, count, width], |at| {
            let inside =
                (0..taps).map(|tap| (tap, indices.at(&[at[1], tap]))).filter(|(_, row)| (0.0..7.0).contains(row));
            inside.map(|(tap, row)| weights.at(&[at[0], at[1], tap]) * table.at(&[at[0], row as usize, at[2]])).sum()
        });
    }
}

#[test]
fn blend_takes_every_pair_of_taps_along_two_axes() {
    for (dtype, largest) in [(DType::F32, false), (DType::F32, true), (DType::U8, false)] {
        for &[count, taps, width] in sizes(&[[5, 2, 1], [3, 4, 37], [9, 3, 3], [31, 2, 70]]) {
            let (table, mut indices) = (array(dtype, &[2, 7, 19, width]), array(DType::I32, &[count, taps]));
            indices.values.iter_mut().step_by(taps).for_each(|index| *index = index.rem_euclid(7.0));
            let (down, across) = (floats(&[2, count, taps]), floats(&[count, taps]));
            let body = |graph: &mut Builder<'_>, [table, indices, down, across]: [Tensor; 4]| {
                graph.blend_axes(&table, &[[&indices, &down], [&indices, &across]], largest)
            };
            check(("blend", false), [&table, &indices, &down, &across], body, &[2, count, count, width], |at| {
                let terms = (0..taps * taps).filter_map(|pair| {
                    let (outer, inner) = ([at[1], pair / taps], [at[2], pair % taps]);
                    let (row, column) = (indices.at(&outer), indices.at(&inner));
                    let weight = down.at(&[at[0], outer[0], outer[1]]) * across.at(&inner);
                    let is_inside = (0.0..7.0).contains(&row) && (0.0..19.0).contains(&column);
                    is_inside.then(|| weight * table.at(&[at[0], row as usize, column as usize, at[3]]))
                });
                if largest { terms.fold(f64::NEG_INFINITY, f64::max) } else { terms.sum() }
            });
        }
    }
}

#[test]
fn random_numbers_are_the_same_everywhere() {
    for &length in sizes(&[67, 0, 70_001]) {
        let key = RandomStream::new(Some(5)).draw();
        let body = |graph: &mut Builder<'_>, []: [Tensor; 0]| graph.random_uniform(&[length.into()], Some(5));
        check(("random", false), [], body, &[length], |at| RandomStream::uniform(key, at[0]).into());
    }
}

#[test]
fn host_routines_serve_every_device() {
    let x = floats(&[5, 2, 2]);
    let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| graph.eval(-x).and_then(|x| graph.determinant(&x));
    check(("host", false), [&x], body, &[5], |at| {
        x.at(&[at[0], 0, 0]) * x.at(&[at[0], 1, 1]) - x.at(&[at[0], 0, 1]) * x.at(&[at[0], 1, 0])
    });
}

#[test]
fn reduce_and_cumulative_sum() {
    for dtype in [DType::F32, DType::I32] {
        for &[rows, length] in sizes(&[[5, 7], [2, 300], [0, 4], [40, 5003]]) {
            let x = array(dtype, &[rows, length]);
            let row = |at: &[usize]| (0..length).map(|index| x.at(&[at[0], index])).collect::<Vec<_>>().into_iter();
            let reduce = |op, expected: &dyn Fn(&[usize]) -> f64| {
                check(("reduce", false), [&x], |graph, [x]| graph.reduce(op, &x, &[1]), &[rows, 1], expected)
            };
            reduce(Reduction::Mean, &|at| row(at).sum::<f64>() / length as f64);
            reduce(Reduction::Min, &|at| row(at).fold(f64::MAX, f64::min));
            reduce(Reduction::ArgMax, &|at| {
                row(at).enumerate().fold((0, f64::MIN), |best, next| if next.1 > best.1 { next } else { best }).0 as f64
            });
            if dtype.is_float() {
                let squares = |at: &[usize]| row(at).map(|x| x * x).sum::<f64>();
                reduce(Reduction::L1Norm, &|at| row(at).map(f64::abs).sum());
                reduce(Reduction::L2Norm, &|at| squares(at).sqrt());
                reduce(Reduction::SumOfSquares, &squares);
            }
            if dtype.is_float() && length < 1000 {
                let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
                    graph.cumulative(Reduction::LogSumExp, &x, 1, false, false)
                };
                let expected = |at: &[usize]| row(at).take(at[1] + 1).map(f64::exp).sum::<f64>().ln();
                check(("cumulative", false), [&x], body, &[rows, length], expected);
            }
            let column = |at: &[usize], from: usize| (from..rows).map(|index| x.at(&[index, at[1]])).sum::<f64>();
            check(
                ("reduce", false),
                [&x],
                |graph, [x]| graph.reduce(Reduction::Sum, &x, &[0]),
                &[1, length],
                |at| column(at, 0),
            );
            check(
                ("cumulative", false),
                [&x],
                |graph, [x]| graph.cumulative(Reduction::Sum, &x, 0, true, true),
                &[rows, length],
                |at| column(at, at[0] + 1),
            );
        }
    }
}

#[test]
fn softmax_and_normalize() {
    for &[rows, length] in sizes(&[[3, 1], [5, 67], [0, 4], [9, 1003]]) {
        let (x, gain, shift, shape) =
            (floats(&[rows, length]), floats(&[length]), floats(&[1, length]), [rows, length]);
        let mean_of = |at: &[usize], term: &dyn Fn(f64) -> f64| {
            (0..length).map(|index| term(x.at(&[at[0], index]))).sum::<f64>() / length as f64
        };
        let log = |at: &[usize]| x.at(at) - (mean_of(at, &f64::exp) * length as f64).ln();
        check(("softmax", false), [&x], |graph, [x]| graph.softmax(&x, 1, true), &shape, log);
        // The negation gives it a tensor to overwrite.
        let negated = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
            let twice = graph.unary(Unary::Neg, &x).and_then(|x| graph.unary(Unary::Neg, &x))?;
            graph.softmax(&twice, 1, false)
        };
        check(("softmax", false), [&x], negated, &shape, |at| log(at).exp());
        for center in [true, false] {
            let body = |graph: &mut Builder<'_>, [x, gain, shift]: [Tensor; 3]| {
                let scaled =
                    graph.normalize(&x, 1, 0.25, center).and_then(|unit| graph.binary(Binary::Mul, &unit, &gain))?;
                graph.binary(Binary::Add, &scaled, &shift)
            };
            check(("normalize", false), [&x, &gain, &shift], body, &shape, |at| {
                let mean = f64::from(center) * mean_of(at, &|x| x);
                (x.at(at) - mean) / (mean_of(at, &|x| (x - mean).powi(2)) + 0.25).sqrt() * gain.at(at) + shift.at(at)
            });
        }
    }
}

#[test]
fn matmul_with_its_epilogue() {
    for constant in [true, false] {
        for &[rows, depth, columns] in sizes(&[[7, 13, 5], [1, 9, 22], [3, 0, 4], [0, 4, 3], [67, 800, 131]]) {
            let (a, b) = (floats(&[2, depth, rows]), floats(&[depth, columns]).constant(constant));
            let (bias, residual) = (floats(&[columns]), floats(&[2, rows, columns]));
            let body = |graph: &mut Builder<'_>, [a, b, bias, residual]: [Tensor; 4]| {
                let product = graph.matmul(&a.move_axis(2, 1), &b)?;
                let sum =
                    [bias, residual].iter().try_fold(product, |sum, addend| graph.binary(Binary::Add, &sum, addend))?;
                graph.unary(Unary::Tanh, &sum)
            };
            check(("matmul+bias+residual+tanh", false), [&a, &b, &bias, &residual], body, &[2, rows, columns], |at| {
                let product: f64 = (0..depth).map(|k| a.at(&[at[0], k, at[1]]) * b.at(&[k, at[2]])).sum();
                (product + bias.at(at) + residual.at(at)).tanh()
            });
        }
    }
    for dtype in [DType::F32, DType::F64, DType::I64] {
        let (a, b) = (array(dtype, &[2, 1, 3, 11]), array(dtype, &[3, 6, 11]));
        let expected = |at: &[usize]| (0..11).map(|k| a.at(&[at[0], 0, at[2], k]) * b.at(&[at[1], at[3], k])).sum();
        check(
            ("matmul", false),
            [&a, &b],
            |graph, [a, b]| graph.matmul(&a, &b.move_axis(2, 1)),
            &[2, 3, 3, 6],
            expected,
        );
    }
}

#[test]
fn attention() {
    for &[queries, keys, depth, features] in
        sizes(&[[1, 70, 5, 3], [5, 3, 8, 67], [0, 4, 4, 4], [67, 21, 5, 18], [70, 211, 20, 9]])
    {
        let (q, k, v) = (floats(&[2, queries, depth]), floats(&[2, keys, depth]), floats(&[1, keys, features]));
        let mut mask = floats(&[queries, keys]);
        // Each query's first keys are masked, so that whole blocks are.
        mask.values.chunks_mut(keys).for_each(|row| row[..65.min(keys - 2)].fill(f64::NEG_INFINITY));
        let body = |graph: &mut Builder<'_>, [q, k, v, mask]: [Tensor; 4]| {
            let scores =
                graph.matmul(&q, &k.move_axis(2, 1)).and_then(|scores| graph.binary_with(Binary::Mul, &scores, 0.5))?;
            let weights =
                graph.binary(Binary::Add, &scores, &mask).and_then(|scores| graph.softmax(&scores, 2, false))?;
            graph.matmul(&weights, &v)
        };
        check(("attention", false), [&q, &k, &v, &mask], body, &[2, queries, features], |at| {
            let score = |key: usize| (0..depth).map(|d| q.at(&[at[0], at[1], d]) * k.at(&[at[0], key, d])).sum::<f64>();
            let weights: Vec<f64> = (0..keys).map(|key| (0.5 * score(key) + mask.at(&[at[1], key])).exp()).collect();
            weights.iter().enumerate().map(|(key, weight)| weight * v.at(&[0, key, at[2]])).sum::<f64>()
                / weights.iter().sum::<f64>()
        });
    }
}
