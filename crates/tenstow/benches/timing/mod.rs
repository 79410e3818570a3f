//! What the benchmarks share.

use std::time::Instant;

/// The median time of one call of each, in seconds. The calls alternate, so that a drifting machine hits both alike.
pub fn race(calls: usize, mut ours: impl FnMut(usize), mut peer: impl FnMut(usize)) -> [f64; 2] {
    fn time(calls: usize, action: &mut impl FnMut(usize)) -> f64 {
        let start = Instant::now();
        (0..calls).for_each(action);
        start.elapsed().as_secs_f64() / calls as f64
    }
    let rounds: Vec<_> = (0..31).map(|_| [time(calls, &mut ours), time(calls, &mut peer)]).collect();
    [0, 1].map(|side| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[side]).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    })
}
