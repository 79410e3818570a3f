//! Puts threads in a known order: a job can be paused at one of its `tracing` spans or events, and seen to be waiting.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once, mpsc};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// How long a test waits for something that must happen, before it fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A function that is given the name of each span and event of one thread.
type Hook = Box<dyn FnMut(&str)>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// The subscriber that calls each thread's hook. It is global, since `tracing` can cache that a span is unwanted when a
/// thread without a subscriber reaches it first.
struct Hooks;

fn call_hook(metadata: &Metadata<'_>) {
    HOOK.with_borrow_mut(|hook| hook.iter_mut().for_each(|hook| hook(metadata.name())));
}

impl Subscriber for Hooks {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        call_hook(span.metadata());
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        call_hook(event.metadata());
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the other thread never got there");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[derive(Default)]
struct Progress {
    is_paused: AtomicBool,
    launches: AtomicUsize,
}

/// A job on its own thread. Dropping this resumes it, so that a test which fails also ends.
///
/// The job counts as waiting when its thread stays asleep, so a CPU that it runs on should have no worker threads.
pub struct Job<'scope, T> {
    thread: ScopedJoinHandle<'scope, T>,
    /// The file in which Linux gives the state of the thread.
    stat: PathBuf,
    progress: Arc<Progress>,
    resume: mpsc::Sender<()>,
}

impl<'scope, T: Send + 'scope> Job<'scope, T> {
    fn spawn(
        scope: &'scope Scope<'scope, '_>,
        pauses_at: impl Fn(&str) -> bool + Send + 'static,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> Self {
        static SUBSCRIBE: Once = Once::new();
        SUBSCRIBE.call_once(|| tracing::subscriber::set_global_default(Hooks).unwrap());
        let ((resume, resumed), (send_task, task)) = (mpsc::channel(), mpsc::channel());
        let progress = Arc::new(Progress::default());
        let (shared, mut resumed) = (Arc::clone(&progress), Some(resumed));
        let hook = move |name: &str| {
            shared.launches.fetch_add(usize::from(name == "launch"), SeqCst);
            if let Some(resumed) = resumed.take_if(|_| pauses_at(name)) {
                shared.is_paused.store(true, SeqCst);
                let _ = resumed.recv();
                shared.is_paused.store(false, SeqCst);
            }
        };
        let thread = scope.spawn(move || {
            HOOK.set(Some(Box::new(hook)));
            send_task.send(std::fs::read_link("/proc/thread-self").unwrap()).unwrap();
            work()
        });
        Self { thread, stat: Path::new("/proc").join(task.recv().unwrap()).join("stat"), progress, resume }
    }

    /// Starts `work`, and returns when it has paused at the first span or event whose name `pauses_at` accepts.
    #[track_caller]
    pub fn paused(
        scope: &'scope Scope<'scope, '_>,
        pauses_at: impl Fn(&str) -> bool + Send + 'static,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> Self {
        let job = Self::spawn(scope, pauses_at, work);
        wait_until(|| job.progress.is_paused.load(SeqCst) || job.thread.is_finished());
        assert!(!job.thread.is_finished(), "the job ended without pausing");
        job
    }

    /// Starts a run, and returns when it has its memory and has paused before its first launch.
    #[track_caller]
    pub fn holding(scope: &'scope Scope<'scope, '_>, work: impl FnOnce() -> T + Send + 'scope) -> Self {
        Self::paused(scope, |name| name == "launch", work)
    }

    /// Starts `work`, and returns when it is waiting for another job.
    #[track_caller]
    pub fn waiting(scope: &'scope Scope<'scope, '_>, work: impl FnOnce() -> T + Send + 'scope) -> Self {
        let job = Self::spawn(scope, |_| false, work);
        job.expect_to_wait();
        job
    }

    /// Resumes a paused job, and returns when it is waiting for another.
    #[track_caller]
    pub fn resume_until_waiting(&self) {
        self.resume.send(()).unwrap();
        wait_until(|| !self.progress.is_paused.load(SeqCst));
        self.expect_to_wait();
    }

    #[track_caller]
    fn expect_to_wait(&self) {
        let is_asleep = || std::fs::read_to_string(&self.stat).is_ok_and(|stat| stat.contains(") S "));
        // A thread also sleeps for a moment on a contended lock, so one look is not enough.
        let stays_asleep = || (0..5).inspect(|_| std::thread::sleep(Duration::from_millis(2))).all(|_| is_asleep());
        wait_until(|| stays_asleep() || self.thread.is_finished());
        assert!(!self.thread.is_finished(), "the job ended without waiting");
    }

    /// How many launches the job has reached, those of an attempt that it gave up included.
    pub fn launches(&self) -> usize {
        self.progress.launches.load(SeqCst)
    }

    /// Resumes the job if it is paused, and returns its result.
    #[track_caller]
    pub fn finish(self) -> T {
        drop(self.resume);
        wait_until(|| self.thread.is_finished());
        self.thread.join().unwrap()
    }
}
