//! Liveness: when each buffer is needed, and how many are needed at once.

/// A buffer's size and its live range, which is from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// The size of the buffer. Offsets are sums of sizes, so aligned sizes give aligned offsets.
    pub bytes: usize,
    /// The first step that touches the buffer.
    pub first: usize,
    /// The last step that touches the buffer.
    pub last: usize,
}

/// One end of a live range. It holds the buffer's index among the lifetimes.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Start(usize),
    End(usize),
}

/// The starts and ends of the buffers that are not empty, in the order of time. Within a step, starts come first.
pub(super) fn events(lifetimes: &[Lifetime]) -> Vec<Event> {
    let used = lifetimes.iter().enumerate().filter(|(_, lifetime)| lifetime.bytes > 0);
    let mut times: Vec<_> =
        used.flat_map(|(buffer, lifetime)| [(2 * lifetime.first, buffer), (2 * lifetime.last + 1, buffer)]).collect();
    times.sort_unstable();
    let event = |(time, buffer): (usize, usize)| if time % 2 == 0 { Event::Start(buffer) } else { Event::End(buffer) };
    times.into_iter().map(event).collect()
}

/// How much the live ranges overlap.
#[derive(Default)]
pub(super) struct Pressure {
    /// The most bytes that are live at one step.
    pub peak_bytes: usize,
    /// The number of pairs of buffers that are live together, which is the number of edges in the interference graph.
    pub pairs: usize,
}

impl Pressure {
    pub fn measure(lifetimes: &[Lifetime], events: &[Event]) -> Self {
        let (mut pressure, mut live, mut live_bytes) = (Self::default(), 0, 0);
        for &event in events {
            match event {
                Event::Start(buffer) => {
                    pressure.pairs += live;
                    live += 1;
                    live_bytes += lifetimes[buffer].bytes;
                    pressure.peak_bytes = pressure.peak_bytes.max(live_bytes);
                }
                Event::End(buffer) => {
                    live -= 1;
                    live_bytes -= lifetimes[buffer].bytes;
                }
            }
        }
        pressure
    }
}
