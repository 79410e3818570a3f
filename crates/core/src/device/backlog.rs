//! The runs that are queued on a device and that nothing has waited for, with the errors that they may yet turn out to
//! have.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::memory::{Access, Block, Budget, Event, Evict, Stream, enqueue};
use crate::{BadIndex, Error, Result, lock};

/// The most runs that a device has queued, and the most unread reports. Queueing one more waits for the oldest, so
/// that a loop which never reads cannot fill the host's memory with commands.
const MAX_QUEUED: usize = 256;

/// The report of bad indices that a queued run leaves on its device. Each tensor that depends on the run holds it.
pub struct Report {
    state: Mutex<ReportState>,
    /// Whether the caller has been given the report's error.
    is_delivered: AtomicBool,
}

enum ReportState {
    Unread { block: Block, explain: Box<dyn Fn(BadIndex) -> Error + Send> },
    Read(Result<()>),
}

impl Report {
    /// Waits for the run, and fails if it met a bad index.
    pub(crate) fn check(&self) -> Result<()> {
        self.read().inspect_err(|_| self.is_delivered.store(true, Relaxed))
    }

    /// The run's outcome, if the report has been read. It never waits.
    pub(crate) fn known(&self) -> Option<Result<()>> {
        match &*self.state.try_lock().ok()? {
            ReportState::Read(outcome) => Some(outcome.clone()),
            ReportState::Unread { .. } => None,
        }
    }

    /// Reads the report unless that has been done, and frees its block. It takes no memory, so an eviction may call it.
    fn read(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let outcome = match &*state {
            ReportState::Read(outcome) => return outcome.clone(),
            ReportState::Unread { block, explain } => {
                download(block).and_then(|bad| if bad.step == 0 { Ok(()) } else { Err(explain(bad)) })
            }
        };
        *state = ReportState::Read(outcome.clone());
        outcome
    }
}

fn download(block: &Block) -> Result<BadIndex> {
    let (streams, mut report) = (block.streams().expect("only a device reports later"), BadIndex::default());
    block.wait(Access::Read)?;
    let (from, to) = (block.range().part(0, size_of::<BadIndex>()), (&raw mut report).cast());
    // SAFETY: both ends are as large as a report, and the copy is waited for even if queueing it fails halfway.
    let queue = || unsafe { streams.download(Stream::Direct, from, to) };
    let queued = enqueue(streams, Stream::Direct, [(block, Access::Read)], queue);
    streams.finish(Stream::Direct).and(queued).map(|_| report)
}

#[derive(Default)]
struct State {
    /// The ends of the latest queued runs, oldest first.
    ends: VecDeque<Event>,
    /// The reports that may be unread, oldest first.
    reports: VecDeque<Arc<Report>>,
    /// The reports that have left that queue with an error which the caller has not been given, oldest first.
    failed: Vec<Arc<Report>>,
}

/// One device's queued runs.
#[derive(Default)]
pub(super) struct Backlog(Mutex<State>);

impl Backlog {
    /// Notes the end of a run.
    pub fn add_run(&self, end: Event) -> Result<()> {
        let mut state = lock(&self.0);
        state.ends.push_back(end);
        let oldest = (state.ends.len() > MAX_QUEUED).then(|| state.ends.pop_front()).flatten();
        drop(state);
        oldest.map_or(Ok(()), |oldest| oldest.wait())
    }

    /// Takes over the `block` in which a queued run reports, and on which that run is pending. The run holds a lease.
    pub fn add_report(&self, block: Block, explain: Box<dyn Fn(BadIndex) -> Error + Send>) -> Arc<Report> {
        let state = Mutex::new(ReportState::Unread { block, explain });
        let report = Arc::new(Report { state, is_delivered: false.into() });
        let mut state = lock(&self.0);
        state.reports.push_back(Arc::clone(&report));
        let is_full = state.reports.len() > MAX_QUEUED;
        drop(state);
        if is_full {
            self.evict();
        }
        report
    }

    /// Reads every report so far, and fails with the first error that the caller has not been given and the number of
    /// others.
    pub fn settle(&self, budget: &Budget) -> Result<()> {
        let reports = lock(&self.0).reports.clone();
        reports.iter().for_each(|report| drop(report.read()));
        // An allocation that has just missed the freed blocks in the pool must still find their reports to evict.
        let _budget = budget.lock();
        let mut state = lock(&self.0);
        reports.iter().for_each(|report| state.retire(report));
        let mut failed = std::mem::take(&mut state.failed);
        failed.retain(|report| !report.is_delivered.load(Relaxed));
        let others = (failed.len() > 1).then(|| format!("later queued runs failed too: at least {}", failed.len() - 1));
        failed.first().map_or(Ok(()), |first| first.check().map_err(|error| error.with_lines(others)))
    }
}

impl State {
    /// Takes a report that has been read off the front of the queue, unless another thread has.
    fn retire(&mut self, report: &Arc<Report>) {
        if self.reports.pop_front_if(|front| Arc::ptr_eq(front, report)).is_some() && report.read().is_err() {
            self.failed.retain(|earlier| !earlier.is_delivered.load(Relaxed));
            if self.failed.len() < MAX_QUEUED {
                self.failed.push(Arc::clone(report));
            }
        }
    }
}

impl Evict for Backlog {
    /// Reads the oldest report, which frees its block.
    fn evict(&self) -> bool {
        let Some(oldest) = lock(&self.0).reports.front().cloned() else { return false };
        let _ = oldest.read();
        lock(&self.0).retire(&oldest);
        true
    }
}

/// The reports of the queued runs that some data depends on.
#[derive(Clone, Default)]
pub struct Reports(Vec<Arc<Report>>);

impl Reports {
    /// Adds one report.
    pub fn push(&mut self, report: Arc<Report>) {
        self.0.push(report);
    }

    /// Adds those of `other` that can still matter. One known error is enough, so the list stays short.
    #[inline]
    pub fn include(&mut self, other: &Self) {
        let mut has_failed = false;
        for report in &other.0 {
            let matters =
                report.known().is_none_or(|outcome| outcome.is_err() && !std::mem::replace(&mut has_failed, true));
            if matters && !self.0.iter().any(|held| Arc::ptr_eq(held, report)) {
                self.0.push(Arc::clone(report));
            }
        }
    }

    /// Waits for the runs, and says whether all have succeeded.
    pub(crate) fn are_clear(&self) -> bool {
        self.0.iter().all(|report| report.read().is_ok())
    }

    /// Waits for the runs, and fails if one of them did.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|report| report.check())
    }
}
