//! A board, on which one caller at a time posts a job, and from which threads take its tasks.
//!
//! Each thread of a job has a *seat*, with a range of the tasks. The seats form a tree with the caller's at its root. A
//! thread runs its own tasks, and then steals from ever larger subtrees, passing over those that are marked as drained.
//! Finished tasks are counted up the same tree. So a thread looks at a few seats on each level, and no counter is written
//! by all the threads.
//!
//! Nothing is reset for a job. Its *ticket* is the number of the board's earlier tasks, and seats count on from there.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, FAN_OUT, spin_until, thread};

/// The function of a job, which takes the number of a task and that of the thread's seat.
pub type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The ticket of no job.
pub const CLOSED: u64 = 0;

/// A value in cache lines of its own. Processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

#[derive(Default)]
struct Seat {
    /// The ticket plus the number of the seat's tasks that have been taken, or anything less if none has.
    taken: AtomicU64,
    /// How many of the seat's tasks and subtrees are finished. It is zero between jobs.
    finished: AtomicUsize,
    /// The ticket of a job of which the seat's subtree has no task left to take.
    drained: AtomicU64,
}

/// The open job. Its fields change only while the ticket is [`CLOSED`].
#[derive(Default)]
struct Notice {
    ticket: AtomicU64,
    tasks: AtomicUsize,
    seats: AtomicUsize,
    work: AtomicPtr<Work<'static>>,
    panicked: AtomicBool,
}

/// What only callers touch.
#[derive(Default)]
struct Tenancy {
    is_taken: AtomicBool,
    earlier_tasks: AtomicU64,
}

pub struct Board {
    tenancy: Padded<Tenancy>,
    notice: Padded<Notice>,
    seats: Vec<Padded<Seat>>,
}

/// A job as a thread has read it from a board. It may have ended since.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    board: &'a Board,
    pub ticket: u64,
    tasks: usize,
    pub seats: usize,
    work: *const Work<'static>,
}

/// One thread's part in a job.
struct Shift<'a, F> {
    job: Job<'a>,
    seat: usize,
    /// Asked after each task.
    should_leave: F,
    panic: Option<Box<dyn Any + Send>>,
}

/// Part `index` of `0..items`, cut into `parts` whose lengths differ by at most one.
pub fn even_part(items: usize, index: usize, parts: usize) -> Range<usize> {
    // A small kernel has one part, and would spend longer on the divisions than on its work.
    if parts == 1 {
        return 0..items;
    }
    let start = |index: usize| index * (items / parts) + index * (items % parts) / parts;
    start(index)..start(index + 1)
}

fn parent(seat: usize) -> Option<usize> {
    seat.checked_sub(1).map(|index| index / FAN_OUT)
}

impl Board {
    pub fn new(seats: usize) -> Self {
        Self {
            tenancy: Padded::default(),
            notice: Padded::default(),
            seats: (0..seats).map(|_| Padded::default()).collect(),
        }
    }

    /// Runs a job from seat 0, unless another caller has the board, and says whether it did. `announce` is called once the
    /// job is open. There are no more seats than tasks.
    pub fn try_run(&self, tasks: usize, seats: usize, work: Work<'_>, announce: impl FnOnce(Job<'_>)) -> bool {
        let (tenancy, notice, root) = (&self.tenancy.0, &self.notice.0, &self.seats[0].0);
        if tenancy.is_taken.swap(true, Acquire) {
            return false;
        }
        let (ticket, pointer) = (tenancy.earlier_tasks.load(Relaxed) + 1, std::ptr::from_ref(&work).cast_mut().cast());
        tenancy.earlier_tasks.store(ticket - 1 + tasks as u64, Relaxed);
        notice.tasks.store(tasks, Release);
        notice.seats.store(seats, Release);
        notice.work.store(pointer, Release);
        notice.ticket.store(ticket, SeqCst);
        let job = Job { board: self, ticket, tasks, seats, work: pointer };
        announce(job);
        let mut shift = Shift { job, seat: 0, should_leave: || false, panic: None };
        shift.drain(0);

        // Only tasks are waited for, so a worker that has lost its processor between two holds nothing up.
        let all = job.parts_of(0);
        while !spin_until(|| root.finished.load(Acquire) == all) {
            thread::yield_now();
        }
        root.finished.store(0, Relaxed);
        notice.ticket.store(CLOSED, Relaxed);
        let panicked = notice.panicked.load(Relaxed) && notice.panicked.swap(false, Relaxed);
        tenancy.is_taken.store(false, Release);
        if let Some(panic) = shift.panic {
            resume_unwind(panic);
        }
        assert!(!panicked, "a kernel panicked on a worker thread");
        true
    }

    /// The open job, if there is one.
    pub fn job(&self) -> Option<Job<'_>> {
        let notice = &self.notice.0;
        let ticket = Some(notice.ticket.load(SeqCst)).filter(|&ticket| ticket != CLOSED)?;
        let (tasks, seats, work) = (notice.tasks.load(Acquire), notice.seats.load(Acquire), notice.work.load(Acquire));
        // Whoever has read a field of a later job also sees that this one was closed.
        (notice.ticket.load(Relaxed) == ticket).then_some(Job { board: self, ticket, tasks, seats, work })
    }
}

impl Job<'_> {
    /// The seats just below `seat`.
    pub fn children(&self, seat: usize) -> Range<usize> {
        self.seats.min(seat * FAN_OUT + 1)..self.seats.min((seat + 1) * FAN_OUT + 1)
    }

    /// The number of a seat's own tasks and of its subtrees.
    fn parts_of(&self, seat: usize) -> usize {
        even_part(self.tasks, seat, self.seats).len() + self.children(seat).len()
    }

    /// Runs tasks from `seat`, which no other thread has, until none is left to take or it `should_leave`. Says whether
    /// none is left.
    pub fn help(self, seat: usize, should_leave: impl Fn() -> bool) -> bool {
        let mut shift = Shift { job: self, seat, should_leave, panic: None };
        std::iter::successors(Some(seat), |&seat| parent(seat)).all(|top| shift.drain(top))
    }

    /// Takes the next of a seat's tasks, which are `all`.
    fn take(&self, seat: &Seat, all: &Range<usize>) -> Option<usize> {
        let mut seen = seat.taken.load(Relaxed);
        loop {
            // Once the job has ended, the count is at least its ticket plus all the seat's tasks.
            let taken = Some(seen.saturating_sub(self.ticket)).filter(|&taken| taken < all.len() as u64)?;
            match seat.taken.compare_exchange(seen, self.ticket + taken + 1, Relaxed, Relaxed) {
                Ok(_) => return Some(all.start + taken as usize),
                Err(now) => seen = now,
            }
        }
    }

    /// Counts tasks of a seat as finished, and with them each subtree that they complete.
    fn finish(&self, mut seat: usize, mut count: usize) {
        loop {
            let finished = &self.board.seats[seat].0.finished;
            let is_complete = finished.fetch_add(count, AcqRel) + count == self.parts_of(seat);
            let Some(above) = parent(seat).filter(|_| is_complete) else { return };
            finished.store(0, Relaxed);
            (seat, count) = (above, 1);
        }
    }
}

impl<F: Fn() -> bool> Shift<'_, F> {
    /// Runs the tasks that are left in the subtree of `top`. Returns false if the thread leaves before they are all taken.
    fn drain(&mut self, top: usize) -> bool {
        let job = self.job;
        let (seat, children) = (&job.board.seats[top].0, job.children(top));
        if !children.is_empty() && seat.drained.load(Relaxed) == job.ticket {
            return true;
        }
        let (all, mut count, mut stays) = (even_part(job.tasks, top, job.seats), 0, true);
        while stays && let Some(task) = job.take(seat, &all) {
            // SAFETY: the pointer came with the ticket under which this task was taken. The caller keeps the function alive
            // until every task is counted as finished, and this one is counted only below.
            let work = unsafe { *job.work };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(task, self.seat))) {
                job.board.notice.0.panicked.store(true, Relaxed);
                self.panic.get_or_insert(panic);
            }
            (count, stays) = (count + 1, !(self.should_leave)());
        }
        if count > 0 {
            job.finish(top, count);
        }
        // Thieves start at different children.
        let turn = self.seat;
        stays = stays && (0..children.len()).all(|index| self.drain(children.start + (turn + index) % children.len()));
        if stays && !children.is_empty() {
            seat.drained.store(job.ticket, Relaxed);
        }
        stays
    }
}
