//! Float convolution as a GEMM for each group, and the choice of its algorithm.

use std::ops::Range;

use tenstow_core::primitive::Window;
use tenstow_core::{Launch, Result};

use super::im2col::{Im2col, Origin};
use super::indirect::Indirect;
use super::winograd::{Tiling, Winograd};
use crate::cells::ByteCells;
use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Bf16Microkernel, Blocking, Gemm, GemmShape, Lhs, Rhs, RhsForm, Task};
use crate::kernels::operands::{Outputs, panel_width};
use crate::view::{Grid, Matrix};

pub struct Conv {
    im2col: Im2col,
    algorithm: Algorithm,
    blocking: Blocking,
    weights_form: RhsForm,
    /// The offset of the weights, if they are not packed.
    weights_offset: usize,
    outputs: Outputs,
    lhs_scratch: usize,
    rhs_scratch: usize,
}

/// How a convolution gets the LHS of its GEMM.
enum Algorithm {
    /// The input already is that matrix.
    Pointwise,
    /// The input is transformed, tile by tile.
    Winograd(Tiling),
    /// The input is read where it lies, through an indirection buffer.
    Indirect(Indirect),
    /// The im2col matrix is gathered, a cache block at a time.
    Im2col,
    /// The same as `bfloat16`, for weights in pairs.
    Rounded,
}

impl Algorithm {
    fn choose(cpu: &Cpu, im2col: &Im2col, shape: GemmShape, weights: RhsForm) -> Self {
        if weights == RhsForm::Pairs {
            Self::Rounded
        } else if let Some(tiling) = Tiling::new(im2col, shape).filter(|_| cpu.allows_winograd) {
            Self::Winograd(tiling)
        } else if !im2col.are_scattered() {
            Self::Pointwise
        } else if let Some(indirect) = Indirect::new::<f32>(im2col).filter(|_| shape.rows > 1) {
            Self::Indirect(indirect)
        } else {
            Self::Im2col
        }
    }

    fn blocking(&self, cpu: &Cpu, shape: GemmShape) -> Blocking {
        match self {
            Self::Pointwise => Blocking::new(cpu, shape),
            Self::Indirect(indirect) => Blocking::new(cpu, shape).sharing_rows(cpu, indirect.is_shared()),
            Self::Winograd(tiling) => {
                Blocking::for_winograd(cpu, GemmShape { rows: tiling.count, ..shape }, tiling.points(), tiling.k)
            }
            Self::Im2col => Blocking::for_im2col(cpu, shape),
            Self::Rounded => RhsForm::blocking_of_pairs(cpu, shape),
        }
    }

    fn scratch_bytes(&self, blocking: &Blocking) -> usize {
        match self {
            Self::Pointwise | Self::Rounded => 0,
            Self::Winograd(tiling) => Winograd::scratch_bytes(tiling, blocking),
            Self::Indirect(indirect) => indirect.scratch_bytes::<f32>(blocking),
            Self::Im2col => blocking.max_rows() * blocking.k_block * size_of::<f32>(),
        }
    }
}

impl Conv {
    pub fn new(cpu: &Cpu, window: &Window, launch: Launch<'_>) -> Result<Self> {
        let (im2col, weights) = (Im2col::new(window, launch)?, &launch.inputs[1]);
        let outputs = Outputs::of_window(launch, weights.layout.shape[0])?;
        let (Grid { rows, columns, .. }, width) = (outputs.out.grid, panel_width(cpu, weights)?);
        let shape = GemmShape { count: outputs.out.count(), rows, k: im2col.k(), columns, width };
        let weights_form = RhsForm::of(weights);
        let algorithm = Algorithm::choose(cpu, &im2col, shape, weights_form);
        let blocking = algorithm.blocking(cpu, shape);
        Ok(Self {
            lhs_scratch: algorithm.scratch_bytes(&blocking).next_multiple_of(64),
            rhs_scratch: weights_form.scratch_bytes(&blocking),
            im2col,
            algorithm,
            blocking,
            weights_form,
            weights_offset: weights.layout.offset,
            outputs,
        })
    }

    /// The weights of one group.
    fn rhs<'a>(&self, context: &Context<'a>, group: usize) -> Rhs<'a> {
        let Blocking { k, columns, .. } = self.blocking;
        self.weights_form.packed(&self.blocking, context.inputs[1], group).unwrap_or_else(|| {
            Rhs::Strided(
                Grid::rows(k, columns, columns).over(context.floats(1), self.weights_offset + group * k * columns),
            )
        })
    }

    fn run_task(&self, context: &Context<'_>, task: &Task, scratch: ByteCells<'_>) {
        let (Self { im2col, blocking, .. }, isa, group) = (self, context.isa, task.gemm);
        let [lhs_scratch, rhs_scratch] = scratch.split([self.lhs_scratch, self.rhs_scratch]);
        let (input, rhs, output) = (context.floats(0), self.rhs(context, group), self.outputs.get(context, group));
        let gemm = Gemm { isa, blocking, rhs, output, scratch: rhs_scratch };
        let is_ready = |ks: &Range<usize>| task.same_rows && ks.len() == blocking.k;
        let origin = |ks: &Range<usize>| Origin { pixel: task.rows.start, element: ks.start };
        let gather = |ks: Range<usize>| {
            let lhs = Grid::rows(task.rows.len(), ks.len(), ks.len()).over(lhs_scratch.of(), 0);
            if !is_ready(&ks) {
                im2col.gather(isa, input, 0.0, group, origin(&ks), lhs);
            }
            lhs
        };
        let look_up = |indirect: &Indirect, ks: Range<usize>| {
            let lhs = indirect.lhs(blocking, im2col.of_group(input, group), task.rows.len(), ks.clone(), lhs_scratch);
            if !is_ready(&ks) {
                indirect.fill(im2col, 0.0, origin(&ks), &lhs);
            }
            Lhs::Indirect(lhs)
        };
        match &self.algorithm {
            Algorithm::Pointwise => gemm.multiply(im2col.in_place(input, group).expect("it is pointwise"), task),
            Algorithm::Winograd(tiling) => Winograd::new(tiling, im2col, &gemm, task, lhs_scratch).run(input),
            Algorithm::Indirect(indirect) => gemm.run(&|ks| look_up(indirect, ks), task),
            Algorithm::Im2col if blocking.rows == 1 && blocking.k_block == blocking.k => {
                gemm.multiply(gather(0..blocking.k), task);
            }
            Algorithm::Im2col => gemm.run(&|ks| gather(ks).into(), task),
            Algorithm::Rounded => match im2col.in_place(input, group) {
                Some(matrix) => gemm.multiply(matrix, task),
                None => {
                    let round = |element, to: Matrix<'_, u16>| {
                        let first = Origin { pixel: task.rows.start, element };
                        im2col.gather_by(input, 0, group, first, to, |from, to| Bf16Microkernel::round(isa, from, to));
                    };
                    gemm.run_rounded(im2col.k(), &round, task);
                }
            },
        }
    }
}

// SAFETY: a task writes its own pixels (Winograd's tiles share none) and panels of the output, and its thread's
// scratch. It reads the residual, which may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Conv {
    fn max_threads(&self) -> usize {
        self.blocking.max_threads()
    }

    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.lhs_scratch + self.rhs_scratch
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| self.run_task(context, task, scratch));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tenstow_core::primitive::{Epilogue, Primitive, WindowAxis};
    use tenstow_core::{DType, Layout, Operand};

    use super::*;
    use crate::simd::Isa;
    use crate::threads::ThreadPool;

    /// A convolution in ONNX's terms.
    #[derive(Clone, Copy, Debug)]
    struct Case {
        image: &'static [usize],
        filters: &'static [usize],
        pads: &'static [i64],
        dilations: [usize; 2],
        stride: usize,
    }

    const fn case(image: &'static [usize], filters: &'static [usize], pads: &'static [i64]) -> Case {
        Case { image, filters, pads, dilations: [1, 1], stride: 1 }
    }

    /// Cases that take Winograd's method on every instruction set. Keep the shapes of the Python test
    /// `test_winograd_with_its_epilogue`, which checks results, among these and [`WINOGRAD_WITH_NARROW_PANELS`].
    const WINOGRAD: [Case; 7] = [
        case(&[2, 21, 19, 23], &[35, 21, 3, 3], &[1, 1, 1, 1]),
        case(&[1, 150, 21, 22], &[70, 150, 3, 3], &[0, 2, 1, 0]),
        Case { dilations: [2, 3], ..case(&[1, 32, 30, 33], &[34, 16, 3, 3], &[2, 3, 2, 3]) },
        case(&[2, 70, 1000], &[17, 70, 3], &[1, 1]),
        Case { dilations: [6, 1], ..case(&[1, 70, 301], &[33, 70, 5], &[12, 12]) },
        Case { dilations: [12, 1], ..case(&[1, 32, 500], &[32, 32, 7], &[36, 36]) },
        case(&[1, 16, 3, 200], &[40, 16, 1, 11], &[1, 5, 0, 5]),
    ];

    /// Cases whose few tiles repay transforming the weights only in panels of up to 16 columns.
    const WINOGRAD_WITH_NARROW_PANELS: [Case; 2] =
        [case(&[1, 150, 13, 14], &[70, 150, 3, 3], &[0, 2, 1, 0]), case(&[2, 19, 1000], &[17, 19, 3], &[1, 1])];

    fn chosen(isa: Isa, allows_winograd: bool, Case { image, filters, pads, dilations, stride }: Case) -> &'static str {
        let (spatial, taps, groups) = (&image[2..], &filters[2..], image[1] / filters[1]);
        let axes = taps.iter().zip(dilations).map(|(&size, dilation)| WindowAxis { size, stride, dilation });
        let window = Window { axes: axes.collect() };
        let output_sizes = window.axes.iter().enumerate().map(|(index, axis)| {
            let padded = spatial[index] + (pads[index] + pads[spatial.len() + index]) as usize;
            (padded - (axis.size - 1) * axis.dilation - 1) / stride + 1
        });
        let operand = |parts: [&[usize]; 3]| Operand::strided(DType::F32, Layout::dense(&parts.concat()));
        let launch = Launch {
            primitive: &Primitive::Conv(window.clone(), Epilogue::default(), Default::default()),
            inputs: &[
                operand([&image[..1], spatial, &image[1..2]]),
                operand([&[groups], taps, &[filters[1], filters[0] / groups]]),
            ],
            outputs: &[operand([&image[..1], &output_sizes.collect::<Vec<_>>(), &filters[..1]])],
            dims: pads,
        };
        let cpu = Cpu { isa, thread_count: 1, threads: Arc::new(ThreadPool::new(1)), allows_winograd };
        match Conv::new(&cpu, &window, launch).unwrap().algorithm {
            Algorithm::Pointwise => "pointwise",
            Algorithm::Winograd(_) => "winograd",
            Algorithm::Indirect(_) => "indirect",
            Algorithm::Im2col | Algorithm::Rounded => "im2col",
        }
    }

    #[test]
    fn winograd_is_chosen_where_it_pays_unless_it_is_turned_off() {
        for isa in Isa::available() {
            let if_narrow = if isa.panel_width() > 16 { "indirect" } else { "winograd" };
            let cases = WINOGRAD.map(|case| (case, "winograd")).into_iter();
            for (case, want) in cases.chain(WINOGRAD_WITH_NARROW_PANELS.map(|case| (case, if_narrow))) {
                assert_eq!(chosen(isa, true, case), want, "{case:?} on {}", isa.name());
                assert_eq!(chosen(isa, false, case), "indirect", "{case:?} on {}", isa.name());
            }
        }
    }

    #[test]
    fn other_shapes_get_the_other_algorithms() {
        let cases = [
            (case(&[1, 32, 20, 20], &[32, 32, 1, 1], &[0; 4]), "pointwise"),
            (Case { stride: 2, ..WINOGRAD[0] }, "indirect"),
            (case(&[1, 3, 40, 40], &[32, 3, 3, 3], &[1; 4]), "indirect"),
            (case(&[1, 32, 4, 4], &[32, 32, 3, 3], &[1; 4]), "indirect"),
            (case(&[1, 1, 40, 40], &[32, 1, 3, 3], &[1; 4]), "im2col"),
            (case(&[1, 32, 3, 3], &[32, 32, 3, 3], &[0; 4]), "im2col"),
        ];
        for (isa, (case, want)) in Isa::available().into_iter().flat_map(|isa| cases.map(|case| (isa, case))) {
            assert_eq!(chosen(isa, true, case), want, "{case:?} on {}", isa.name());
        }
    }
}
