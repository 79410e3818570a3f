//! Whole models on CUDA, against the same models on the CPU. The real NVRTC compiles their kernels, for sm_90 and sm_75,
//! and each launch is held to the compiled signature. The stand-in driver does each piece of work as late as it may, so
//! a block that is reused too early gives a wrong result.
//!
//! The tests in `on_any_card` use the machine's own driver under `TENSTOW_TEST_DEVICE=cuda`.

mod common;

use std::sync::LazyLock;

use tenstow::ops::{self, View};
use tenstow::{Decoder, Device, ErrorKind, Input, Model, Outputs, Result, Session, SharedTensor};

use crate::common::gpus::{StandIn, has_card, open, pair};
use crate::common::networks::{Encoder, Llama, classifier};
use crate::common::{FLOAT, Onnx};

static CPU: LazyLock<Device> = LazyLock::new(Device::cpu);
const SMALL: Encoder = Encoder { vocabulary: 50, layers: 2, heads: 3, width: 24 };
const LLAMA: Llama = Llama { vocabulary: 50, layers: 3, heads: 4, kv_heads: 2, width: 64, hidden_width: 96 };

fn waves(shape: &[usize]) -> SharedTensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|index: usize| (index as f32).sin()).collect();
    SharedTensor::from_slice(&*CPU, &values, shape).unwrap()
}

/// Gives a model those that it takes of `ids` as a slice, and of `mask` and `image` as tensors. Reads its outputs.
fn run(model: &Model, session: &mut Session, [batch, length]: [usize; 2]) -> Result<Outputs> {
    let (ids, shape): (Vec<i64>, _) =
        ((0..batch * length).map(|index| index as i64 * 7 % 50).collect(), [batch, length]);
    let (mask, image) = (waves(&[batch, 1, 1, length]), waves(&[batch, 3, length, 12]));
    let mut inputs =
        vec![("ids", Input::from_slice(&ids, &shape)), ("mask", (&mask).into()), ("image", (&image).into())];
    inputs.retain(|(name, _)| model.inputs().iter().any(|input| input.name == *name));
    let outputs = session.run(&inputs)?;
    outputs.iter().try_for_each(|(_, tensor)| tensor.read(&*CPU).map(drop))?;
    Ok(outputs)
}

/// The largest difference; NaN if either has one.
fn distance(got: &SharedTensor, want: &SharedTensor) -> f32 {
    assert_eq!(got.shape(), want.shape());
    let [got, want] = [got, want].map(|tensor| tensor.read(&*CPU).unwrap().as_slice::<f32>().unwrap());
    got.iter().zip(want).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

fn products() -> usize {
    StandIn::count("stand_in_products")
}

/// What `job` returns, and the kernels, GEMMs and graphs that it queues. A real card counts none.
fn counting_launches<T>(job: impl FnOnce() -> T) -> (T, usize) {
    let count = || if has_card() { 0 } else { StandIn::count("stand_in_launches") };
    let before = count();
    (job(), count() - before)
}

/// Whether runs can be replayed, and their launches be counted. Poison comes between the launches.
fn counts_replays() -> bool {
    !has_card() && std::env::var("TENSTOW_POISON").map_or(true, |value| value == "0")
}

mod on_any_card {
    use super::*;

    #[test]
    fn a_repeated_run_is_replayed_on_its_own_inputs_and_a_bad_index_is_still_found() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let devices = [true, false].map(|graphs| Device::builder("cuda").cuda_graphs(graphs).open().unwrap());
        let mut sessions = devices.map(|device| Model::from_bytes(SMALL.build(), &device).unwrap().session().unwrap());
        let (mask, mut kept) = (waves(&[1, 1, 1, 9]), Vec::new());
        for turn in 0..14 {
            let ids: Vec<i64> = (0..9).map(|index| if turn == 7 { 50 } else { turn + index }).collect();
            let inputs = [("ids", Input::from_slice(&ids, &[1, 9])), ("mask", (&mask).into())];
            let [(got, few), (want, all)] =
                sessions.each_mut().map(|session| counting_launches(|| session.run(&inputs)));
            if turn == 7 {
                assert_eq!(got.unwrap_err().to_string(), want.unwrap_err().to_string());
                continue;
            }
            let outputs = [got.unwrap(), want.unwrap()];
            assert_eq!(distance(&outputs[0][0], &outputs[1][0]), 0.0);
            assert!(
                !counts_replays() || !(2..10).contains(&turn) || turn == 8 || few == 1,
                "{few} of {all} in run {turn}"
            );
            // Outputs that are kept make the next runs write to new memory, and a stale recording would overwrite them.
            kept.extend((turn >= 9).then_some(outputs));
        }
        assert!(kept.iter().all(|[got, want]| distance(&got[0], &want[0]) == 0.0));
    }

    #[test]
    fn a_token_is_replayed_as_the_kv_cache_grows() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, LLAMA.build()).unwrap();
        let devices = [open("cuda"), Device::builder("cuda").cuda_graphs(false).open().unwrap(), Device::cpu()];
        let mut decoders = devices.map(|device| Decoder::builder(&file, 100).open(&device).unwrap());
        for turn in 0..50 {
            let tokens = &[turn; 25][..if turn % 25 == 0 { 25 } else { 1 }];
            let [(got, few), (plain, all), (want, _)] =
                decoders.each_mut().map(|decoder| counting_launches(|| decoder.feed(tokens).unwrap()));
            assert_eq!(got, plain);
            assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 0.02), "{got:?} is not {want:?}");
            assert!(!counts_replays() || turn != 20 || 2 * few < all, "{few} launches of {all}");
        }
    }

    #[test]
    fn half_floats_and_pointwise_convolutions_go_through_cublas() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let (ids, mask) = ([3i64, 1, 4, 1, 5, 9, 2, 6, 5, 3], [tenstow::f16::ZERO; 10]);
        let text = [("ids", Input::from_slice(&ids, &[1, 10])), ("mask", Input::from_slice(&mask, &[1, 1, 1, 10]))];
        let convolutions =
            Onnx::default().input("x", FLOAT, &[2, 8, 5, 5]).weight("w", &[8, 8, 1, 1]).weight("b", &[8]);
        let convolutions =
            convolutions.nodes("a = Conv x w b\n c = Relu a\n d = Conv c w\n y = Add d c").finish(&["y"]);
        let image = waves(&[2, 8, 5, 5]);
        let cases =
            [(SMALL.build_in_half(), &text[..], 6 * SMALL.layers), (convolutions, &[("x", (&image).into())], 2)];
        for (bytes, inputs, expected) in cases {
            let on = |name| Model::from_bytes(bytes.clone(), &open(name))?.session()?.run(inputs);
            let before = (!has_card()).then(products);
            assert!(distance(&on("cuda").unwrap()[0], &on("cpu").unwrap()[0]) < 2e-3);
            assert!(before.is_none_or(|before| products() == before + expected));
        }
    }

    #[test]
    fn models_match_the_cpu_as_shapes_change_on_two_threads() {
        let _stand_in = StandIn::unless_there_is_a_card();
        for bytes in [SMALL.build(), classifier(), common::every_primitive()] {
            let on_cpu = Model::from_bytes(bytes.clone(), &CPU).unwrap();
            for (name, cublas) in pair("cuda").iter().flat_map(|name| [(name, true), (name, false)]) {
                let device = Device::builder(name).cublas(cublas).open().unwrap();
                let model = Model::from_bytes(bytes.clone(), &device).unwrap();
                let work = || {
                    let mut sessions = [&model, &on_cpu].map(|model| model.session().unwrap());
                    for shape in [[1, 2], [2, 67], [0, 4], [3, 5]] {
                        let [got, want] = sessions.each_mut().map(|session| run(&model, session, shape).unwrap());
                        assert!(distance(&got[0], &want[0]) < 1e-4, "{shape:?} on {name}, cuBLAS {cublas}");
                        device.trim();
                    }
                    assert!(sessions[0].usage()[0].launches > 10 && sessions[0].usage()[1].launches == 0);
                };
                std::thread::scope(|scope| {
                    scope.spawn(work);
                    work();
                });
            }
        }
    }

    #[test]
    fn the_plan_counts_workspace_and_staging_to_the_byte() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let shapes: [(&str, &[usize]); 2] = [("ids", &[2, 9]), ("mask", &[2, 1, 1, 9])];
        for pinned_limit in [usize::MAX, 300 << 10, 0] {
            let builder = Device::builder("cuda").pinned_limit(pinned_limit);
            let model = Model::from_bytes(SMALL.build(), &builder.clone().open().unwrap()).unwrap();
            let planned = model.plan(&shapes).unwrap().devices[0].peak_bytes;
            for device in [builder.clone(), builder.memory_limit(planned)].map(|builder| builder.open().unwrap()) {
                let model = Model::from_bytes(SMALL.build(), &device).unwrap();
                run(&model, &mut model.session().unwrap(), [2, 9]).unwrap();
                assert_eq!(device.memory().peak_bytes, planned);
                assert_eq!(device.traffic().pageable_stagings > 0, pinned_limit == 0);
            }
        }
        // The blocks that were copied from directly still hold their events.
        CPU.trim();
    }

    #[test]
    fn weights_stream_under_a_limit_down_to_the_least() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let bytes = Encoder { layers: 1, width: 384, ..SMALL }.build();
        let on = |device: &Device| Model::from_bytes(bytes.clone(), device).unwrap();
        let plan = |model: &Model| model.plan(&[("ids", &[1, 3]), ("mask", &[1, 1, 1, 3])]).unwrap().devices.remove(0);
        let (on_cpu, unlimited) = (on(&CPU), plan(&on(&open("cuda"))));
        let want = run(&on_cpu, &mut on_cpu.session().unwrap(), [1, 3]).unwrap();
        for limit in [unlimited.weight_bytes - 1, unlimited.minimum_limit_bytes] {
            let device = Device::builder("cuda").memory_limit(limit).open().unwrap();
            let model = on(&device);
            let mut session = model.session().unwrap();
            (0..2).for_each(|_| assert!(distance(&run(&model, &mut session, [1, 3]).unwrap()[0], &want[0]) < 1e-4));
            assert!(plan(&model).streamed_bytes > 0 && device.traffic().pageable_stagings == 0);
            assert_eq!(device.memory().peak_bytes, plan(&model).peak_bytes);
        }
    }

    #[test]
    fn products_of_views_in_every_order_and_at_odd_offsets_match_the_cpu() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let cube = waves(&[7, 7, 7]);
        let part = |order: [usize; 3], shape: [usize; 3]| -> Result<View<'_>> {
            (0..3).try_fold(cube.view().transpose(&order)?, |view, axis| view.slice(axis, 1..1 + shape[axis], 1))
        };
        let shapes =
            [[3, 4, 5, 6, 3], [3, 4, 5, 6, 1], [3, 1, 5, 1, 3], [3, 1, 5, 6, 1], [1, 4, 1, 6, 3], [1, 1, 1, 1, 1]];
        for gpu in pair("cuda").map(|name| open(&name)) {
            for [batch, rows, depth, columns, right_batch] in shapes {
                for (left, right) in orders.iter().flat_map(|&left| orders.map(|right| (left, right))) {
                    let [got, want] = [&gpu, &CPU].map(|device| {
                        ops::matmul(
                            device,
                            part(left, [batch, rows, depth])?,
                            part(right, [right_batch, depth, columns])?,
                        )
                    });
                    assert!(distance(&got.unwrap(), &want.unwrap()) < 1e-5, "{left:?} by {right:?}, {rows} rows");
                }
            }
        }
    }
}

#[test]
fn cublas_does_each_product_of_a_transformer_and_every_byte_crosses_from_pinned_memory() {
    let _stand_in = StandIn::take();
    let mut arenas = Vec::new();
    for (cublas, expected) in [(true, 6 * SMALL.layers), (false, 0)] {
        let model = Model::from_bytes(SMALL.build(), &Device::builder("cuda").cublas(cublas).open().unwrap()).unwrap();
        let before = (products(), StandIn::count("stand_in_pageable_copies"));
        run(&model, &mut model.session().unwrap(), [2, 9]).unwrap();
        assert_eq!((products(), StandIn::count("stand_in_pageable_copies")), (before.0 + expected, before.1));
        assert!(
            ["attention", "matmul+bias+gelu", "matmul+bias+residual"]
                .iter()
                .all(|fused| model.bytecode().contains(fused))
        );
        arenas.push(model.plan(&[("ids", &[2, 9]), ("mask", &[2, 1, 1, 9])]).unwrap().devices[0].arena_bytes);
    }
    assert!(arenas[0] >= arenas[1] + (64 << 10), "the workspace is in the arena: {arenas:?}");
}

#[test]
fn factors_keep_every_bit_unless_tf32_is_allowed() {
    let _stand_in = StandIn::take();
    let just_over_one = 1.0 + f32::EPSILON;
    let [x, one] = [just_over_one, 1.0].map(|value| SharedTensor::from_slice(&*CPU, &[value], &[1, 1]).unwrap());
    for (builder, expected) in [(Device::builder("cuda"), just_over_one), (Device::builder("cuda").tf32(true), 1.0)] {
        let product = ops::matmul(&builder.open().unwrap(), &x, &one).unwrap();
        assert_eq!(product.read(&*CPU).unwrap().as_slice::<f32>().unwrap(), [expected]);
    }
}

#[test]
fn a_product_that_cublas_has_no_kernel_for_keeps_its_epilogue() {
    let _stand_in = StandIn::take();
    let model = Onnx::default().input("x", FLOAT, &[-1, 5, 5]).weight("bias", &[5]);
    let bytes = model.nodes("a = MatMul x x\n b = Add a bias\n c = Add b x\n y = Relu c").finish(&["y"]);
    // The second card has no algorithm for a small batch, and calls a larger one invalid.
    for (name, batch, expected) in [("cuda:0", 3, 1), ("cuda:1", 3, 0), ("cuda:1", 4, 0)] {
        let (x, before) = (waves(&[batch, 5, 5]), products());
        let on = |name| Model::from_bytes(bytes.clone(), &open(name))?.session()?.run(&[("x", (&x).into())]);
        assert!(distance(&on(name).unwrap()[0], &on("cpu").unwrap()[0]) < 1e-5);
        assert_eq!(products() - before, expected);
    }
}

#[test]
fn memory_that_the_stream_ordered_allocator_refuses_comes_from_the_plain_one() {
    let stand_in = StandIn::take();
    let (gpu, x) = (open("cuda"), waves(&[1 << 20]));
    let got = stand_in.with_ordered_allocations_up_to(1 << 20, || ops::add(&gpu, &x, &x)).unwrap();
    assert_eq!(distance(&got, &ops::add(&CPU, &x, &x).unwrap()), 0.0);
    drop((x, got));
    CPU.trim();
}

#[test]
fn whichever_call_fails_it_is_an_error_and_the_next_run_is_right() {
    let stand_in = StandIn::take();
    let on_cpu = Model::from_bytes(common::every_primitive(), &CPU).unwrap();
    let want = run(&on_cpu, &mut on_cpu.session().unwrap(), [1, 3]).unwrap();
    let job = |device: &Device| -> Result<()> {
        let model = Model::from_bytes(common::every_primitive(), device)?;
        let got = run(&model, &mut model.session()?, [1, 3])?;
        (0..2).for_each(|output| assert!(distance(&got[output], &want[output]) < 1e-4));
        Ok(())
    };
    let mut messages = String::new();
    // The driver is started only once in a process.
    drop(open("cuda"));
    for count in 0.. {
        let mut device = None;
        let (outcome, has_failed) =
            stand_in.with_failing_call(count, || job(device.insert(Device::builder("cuda").open()?)));
        if let Err(error) = outcome {
            assert!(error.kind() == ErrorKind::Device && error.to_string().contains("999"), "{error}");
            messages += &error.to_string();
        }
        job(&device.unwrap_or_else(|| open("cuda"))).unwrap();
        if !has_failed {
            break;
        }
    }
    let calls = "cuDeviceGetName cuStreamCreate cuMemAllocAsync cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuEventCreate \
        cuEventRecord cuEventSynchronize cuStreamSynchronize cuLaunchKernel cublasLtCreate cublasLtMatmulDescCreate \
        cublasLtMatmulAlgoGetHeuristic cublasLtMatmul";
    calls
        .split_whitespace()
        .for_each(|call| assert!(messages.contains(&format!("{call} failed")), "{call} never failed"));
}

#[test]
fn no_operation_makes_the_host_wait() {
    let stand_in = StandIn::take();
    let gpu = open("cuda");
    let mut other = waves(&[4]);
    common::operations::for_each(&gpu, tenstow::DType::F32, |name, call, mut result| {
        gpu.synchronize().unwrap();
        // A wait would run this work, which is more than any operation queues.
        (0..20).for_each(|_| ops::blas::scal(&gpu, 1.0, &mut other).unwrap());
        for is_compiled in [false, true] {
            let before = stand_in.queued();
            call(&mut result).unwrap();
            assert!((before + 1..before + 40).contains(&stand_in.queued()), "{name}, compiled: {is_compiled}");
        }
    });
}
