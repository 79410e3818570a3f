//! What a kernel is given, and what it promises in return.
//!
//! Cells are not `Sync`, so they cannot be captured by a job of the thread pool. [`Context::parallel_for`] and
//! [`Context::parallel_tasks`] are their only way to another thread, and only a [`CpuKernel`], which is an unsafe
//! trait, is ever given a [`Context`].

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use tenstow_core::{Launch, Result};

use crate::cells::{ByteCells, Floats};
use crate::simd::Isa;
use crate::threads::ThreadPool;

/// A launch gets a thread for each so many elements of its operands.
const ELEMENTS_PER_THREAD: usize = 2048;

/// The processor and the settings for which kernels are prepared.
#[derive(Clone)]
pub struct Cpu {
    pub isa: Isa,
    pub threads: Arc<ThreadPool>,
    /// How many of the threads a kernel may use.
    pub thread_count: usize,
    pub allows_winograd: bool,
}

/// A launch that is prepared for its shapes.
///
/// # Safety
/// `run` writes only the views of its outputs, and its scratch. While a task that it starts writes an element, no task
/// on another thread reads or writes that element.
///
/// An implementation may assume what [`tenstow_core::Kernel::launch`] is promised: an output overlaps an input only as
/// the primitive allows. It may also assume that an output's view reaches no element twice.
pub unsafe trait CpuKernel: Send + Sync {
    /// The bytes of scratch that each thread needs.
    fn scratch_per_thread(&self) -> usize {
        0
    }

    /// The most threads that the kernel has work for. It gets no more, and only they get scratch.
    fn max_threads(&self) -> usize {
        usize::MAX
    }

    /// The bytes of scratch that belong to no one thread.
    fn shared_scratch(&self) -> usize {
        0
    }

    /// Overwrites every element of the outputs.
    fn run(&self, context: &Context<'_>) -> Result<()>;
}

/// The memory and the threads of one launch.
pub struct Context<'a> {
    pub isa: Isa,
    threads: &'a ThreadPool,
    thread_count: usize,
    pub inputs: &'a [ByteCells<'a>],
    pub outputs: &'a [ByteCells<'a>],
    /// The scratch of all the threads together.
    pub scratch: ByteCells<'a>,
    /// The scratch that belongs to no one thread.
    pub shared_scratch: ByteCells<'a>,
}

impl Cpu {
    /// The processor with only as many threads as `launch` could keep busy, since each gets scratch.
    pub fn for_launch(&self, launch: Launch<'_>) -> Self {
        let operands = launch.inputs.iter().chain(launch.outputs);
        let elements = operands.map(|operand| operand.layout.len()).fold(0, usize::saturating_add);
        Self { thread_count: self.thread_count.min(elements.div_ceil(ELEMENTS_PER_THREAD).max(1)), ..self.clone() }
    }

    fn threads_of(&self, kernel: &dyn CpuKernel) -> usize {
        kernel.max_threads().clamp(1, self.thread_count)
    }

    /// The bytes of all the scratch that a kernel needs.
    pub fn scratch_bytes(&self, kernel: &dyn CpuKernel) -> usize {
        let [shared, own] =
            [kernel.shared_scratch(), kernel.scratch_per_thread()].map(|bytes| bytes.next_multiple_of(64));
        shared + own * self.threads_of(kernel)
    }

    /// Runs a kernel on the given memory.
    pub fn run(
        &self,
        kernel: &dyn CpuKernel,
        inputs: &[ByteCells<'_>],
        outputs: &[ByteCells<'_>],
        scratch: ByteCells<'_>,
    ) -> Result<()> {
        let shared = kernel.shared_scratch().next_multiple_of(64);
        let [shared_scratch, scratch] = scratch.split([shared, scratch.len() - shared]);
        let (threads, thread_count) = (&*self.threads, self.threads_of(kernel));
        kernel.run(&Context { isa: self.isa, threads, thread_count, inputs, outputs, scratch, shared_scratch })
    }
}

/// A context on its way to the pool's threads.
struct Lent<'a, 'b>(&'b Context<'a>);

// SAFETY: only the cells keep a context from being `Sync`. Every context is made by `Cpu::run` for a `CpuKernel`, which
// promises that its tasks do not race on them.
unsafe impl Sync for Lent<'_, '_> {}

impl<'a> Context<'a> {
    /// The first output, which for most primitives is the only one.
    #[inline]
    pub fn output(&self) -> ByteCells<'a> {
        self.outputs[0]
    }

    /// One input, as `f32`s.
    pub fn floats(&self, input: usize) -> Floats<'a> {
        self.inputs[input].of()
    }

    /// The threads that the launch may use.
    pub fn thread_count(&self) -> usize {
        self.thread_count
    }

    /// The part of the scratch that belongs to one thread.
    pub fn thread_scratch(&self, thread: usize) -> ByteCells<'a> {
        self.scratch.equal_part(thread, self.thread_count)
    }

    /// Calls `work(context, range, thread)` on disjoint ranges that cover `0..items`, where each item takes about
    /// `cycles`. Calls that overlap in time have different values of `thread`. `work` must not start tasks of its own.
    pub fn parallel_for(&self, items: usize, cycles: usize, work: impl Fn(&Self, Range<usize>, usize) + Sync) {
        let lent = &Lent(self);
        self.threads.split(items, cycles, self.thread_count, move |range, thread| work(lent.get(), range, thread));
    }

    /// Calls `work(context, task, thread)` once for each of `0..tasks`, for a kernel that cuts its work itself. Calls
    /// that overlap in time have different values of `thread`. `work` must not start tasks of its own.
    pub fn parallel_tasks(&self, tasks: usize, work: impl Fn(&Self, usize, usize) + Sync) {
        let lent = &Lent(self);
        self.threads.run(tasks, self.thread_count, &|task, thread| work(lent.get(), task, thread));
    }
}

impl<'a, 'b> Lent<'a, 'b> {
    #[inline]
    fn get(&self) -> &'b Context<'a> {
        self.0
    }
}
