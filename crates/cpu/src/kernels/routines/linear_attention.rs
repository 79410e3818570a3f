//! The recurrence of linear attention. Each head's state stays in the place where it is returned.

use fearless_simd::prelude::*;
use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::cells::{Floats, fill};
use crate::context::{Context, CpuKernel};
use crate::kernels::operands::expect_adjacent_rows;
use crate::simd::lanes::map;
use crate::simd::{inlined, vectorized};

pub struct LinearAttention {
    queries: Batch<3>,
    keys: Batch<2>,
    values: Batch<2>,
    first_state: Batch<2>,
    decays: Batch<2>,
    rates: Option<Batch<1>>,
    results: Batch<3>,
    /// The state, which lies in the last output whether there is one or there are two.
    state: Batch<2>,
}

/// The views of the results and of the state in an older program's one output, `[.., T * G + D, E]`.
fn unpack(both: &Layout, [steps, group, depth]: [usize; 3]) -> (Layout, Layout) {
    let (axis, rows) = (both.rank() - 2, steps * group);
    let mut results = both.clone();
    results.shape[axis] = group;
    results.shape.insert(axis, steps);
    results.strides.insert(axis, both.strides[axis] * group as isize);
    (results, both.narrow(axis, rows..rows + depth))
}

/// Computes `to = to * keep + from * weight`.
#[inline(always)]
fn mix<S: Simd>(simd: S, to: Floats<'_>, keep: f32, from: Floats<'_>, weight: f32) {
    map(simd, [to, from], to, inlined!(|[old, new]: [S::f32s; 2]| new.mul_add(weight, old * keep)));
}

impl LinearAttention {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        launch.outputs.iter().try_for_each(|output| expect_adjacent_rows(&output.layout))?;
        let queries = Batch::new(&launch.inputs[0].layout);
        let [keys, values, first_state, decays] = [1, 2, 3, 4].map(|input| Batch::new(&launch.inputs[input].layout));
        let rates = launch.inputs.get(5).map(|rates| Batch::new(&rates.layout));
        let (results, state) = match launch.outputs {
            [results, state] => (results.layout.clone(), state.layout.clone()),
            _ => unpack(&launch.output().layout, queries.shape),
        };
        let (results, state) = (Batch::new(&results), Batch::new(&state));
        Ok(Self { queries, keys, values, first_state, decays, rates, results, state })
    }

    #[inline(always)]
    fn run_head<S: Simd>(&self, simd: S, context: &Context<'_>, head: usize, update: Floats<'_>) {
        let ([steps, group, depth], query_at) = (self.queries.shape, self.queries.item(head));
        let matrices = [(1, &self.keys), (2, &self.values), (3, &self.first_state), (4, &self.decays)];
        let [key, value, first_state, decay] = matrices.map(|(input, matrix)| {
            let (cells, at) = (context.floats(input), matrix.item(head));
            move |row: usize, column: usize| cells[at([row, column])].get()
        });
        let (results, result_at) = (context.output().of::<f32>(), self.results.item(head));
        let (states, state_at) = (context.outputs[context.outputs.len() - 1].of::<f32>(), self.state.item(head));
        let result = |step: usize, query: usize| &results[result_at([step, query, 0])..][..update.len()];
        let state = |row: usize| &states[state_at([row, 0])..][..update.len()];
        for row in 0..depth {
            state(row).iter().enumerate().for_each(|(column, cell)| cell.set(first_state(row, column)));
        }
        for step in 0..steps {
            update.iter().enumerate().for_each(|(column, cell)| cell.set(value(step, column)));
            let mut rate = 1.0;
            if let Some(rates) = &self.rates {
                rate = context.floats(5)[rates.item(head)([step])].get();
                for row in 0..depth {
                    mix(simd, update, 1.0, state(row), -key(step, row) * decay(step, row));
                }
            }
            (0..group).for_each(|query| fill(result(step, query), 0.0));
            for row in 0..depth {
                mix(simd, state(row), decay(step, row), update, rate * key(step, row));
                for query in 0..group {
                    let weight = context.floats(0)[query_at([step, query, row])].get();
                    mix(simd, result(step, query), 1.0, state(row), weight);
                }
            }
        }
    }
}

// SAFETY: a task writes the results and the state of its own heads, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for LinearAttention {
    fn max_threads(&self) -> usize {
        self.state.starts.len()
    }

    fn scratch_per_thread(&self) -> usize {
        self.state.shape[1] * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let ([steps, group, depth], width) = (self.queries.shape, self.state.shape[1]);
        let rows = steps * group + depth;
        context.parallel_for(self.state.starts.len(), rows * width * depth / 4, |context, heads, thread| {
            let update = &context.thread_scratch(thread).of()[..width];
            heads.for_each(|head| vectorized!(context.isa, |simd| self.run_head(simd, context, head, update)));
        });
        Ok(())
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::sync::Arc;

    use tenstow_core::memory::MemoryRange;
    use tenstow_core::primitive::{Primitive, Routine};
    use tenstow_core::{DType, Operand};

    use super::*;
    use crate::cells::ByteCells;
    use crate::context::Cpu;
    use crate::simd::Isa;
    use crate::threads::ThreadPool;

    /// Runs two heads, with `G = 2`, `D = 3` and `E = 5`, into outputs of the given shapes.
    fn run(steps: usize, outputs: &[&[usize]]) -> Result<Vec<Vec<f32>>> {
        let inputs: [&[usize]; 6] =
            [&[2, steps, 2, 3], &[2, steps, 3], &[2, steps, 5], &[2, 3, 5], &[2, steps, 3], &[2, steps]];
        let operands: Vec<_> =
            inputs.iter().chain(outputs).map(|shape| Operand::strided(DType::F32, Layout::dense(shape))).collect();
        let (inputs, outputs) = operands.split_at(inputs.len());
        let launch = Launch { primitive: &Primitive::Host(Routine::LinearAttention), inputs, outputs, dims: &[] };
        launch.check()?;
        let kernel = LinearAttention::new(launch)?;
        let cpu = Cpu {
            isa: Isa::available()[0],
            thread_count: 1,
            threads: Arc::new(ThreadPool::new(1)),
            allows_winograd: true,
        };

        let values = |len: usize| (0..len).map(|index| ((index + len) as f32).sin()).collect::<Vec<_>>();
        let mut memory: Vec<_> = operands.iter().map(|operand| values(operand.layout.len())).collect();
        let mut scratch = values(16);
        let cells = |floats: &mut Vec<f32>| {
            let range = MemoryRange::of_host(bytemuck::cast_slice_mut::<f32, u8>(floats));
            // SAFETY: each vector outlives the run, and nothing else touches it meanwhile.
            unsafe { ByteCells::new(range) }
        };
        let all: Vec<_> = memory.iter_mut().map(cells).collect();
        cpu.run(&kernel, &all[..inputs.len()], &all[inputs.len()..], cells(&mut scratch))?;
        Ok(memory.split_off(inputs.len()))
    }

    #[test]
    fn the_one_output_of_an_older_program_holds_the_results_and_then_the_state() {
        for steps in [0, 4] {
            let apart = run(steps, &[&[2, steps, 2, 5], &[2, 3, 5]]).unwrap();
            let of_head = |head| apart.iter().flat_map(move |all| &all[head * all.len() / 2..][..all.len() / 2]);
            let expected: Vec<f32> = (0..2).flat_map(of_head).copied().collect();
            assert_eq!(run(steps, &[&[2, steps * 2 + 3, 5]]).unwrap(), [expected]);
        }
    }

    #[test]
    fn outputs_of_neither_form_are_refused() {
        let (results, state, both): (&[usize], &[usize], &[usize]) = (&[2, 4, 2, 5], &[2, 3, 5], &[2, 11, 5]);
        for outputs in [&[][..], &[results], &[both, state], &[results, &[2, 2, 5]], &[both, state, state]] {
            assert!(run(4, outputs).is_err());
        }
    }
}
