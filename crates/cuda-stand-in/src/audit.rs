//! What `scripts/gpu-audit` learns of a run. If `STAND_IN_AUDIT` names a file, that gets a line of JSON for each launch,
//! each GEMM of cuBLAS, and each time that the host waits for any of those.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

const WARP: u32 = 32;
/// The bytes that a card fetches at once.
const SECTOR: usize = 32;

static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
    std::env::var_os("STAND_IN_AUDIT").map(|path| File::create(path).expect("the audit's file can be written"))
});

pub fn is_on() -> bool {
    LOG.is_some()
}

/// Writes the line of an event. `fields` are the members of its object after the first.
pub fn note(event: &str, fields: &str) {
    if let Some(mut log) = LOG.as_ref() {
        writeln!(log, r#"{{"event": "{event}"{fields}}}"#).expect("the audit's file can be written");
    }
}

/// One access to memory by one thread, as `meter.h` reports it.
#[repr(C)]
pub struct Access {
    /// The address of the instruction.
    site: usize,
    address: usize,
    bytes: usize,
    block: u32,
    thread: u32,
    /// The barriers that the block has passed.
    barriers: u32,
    is_store: bool,
}

/// An instruction between two barriers of a block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    block: u32,
    barriers: u32,
    site: usize,
    is_store: bool,
}

/// The accesses to the card's memory that some blocks of a launch make.
#[derive(Default)]
pub struct Meter {
    /// Where the launch's allocations lie on the host.
    pub allocations: Vec<Range<usize>>,
    /// How often each thread has come to each place.
    visits: HashMap<(Place, u32), u32>,
    /// The bytes that a warp asks for at once: by the place, the warp and the visit. They count from an aligned address.
    requests: HashMap<(Place, u32, u32), Vec<Range<usize>>>,
}

impl Meter {
    pub extern "C" fn record(&mut self, &Access { site, address, bytes, block, thread, barriers, is_store }: &Access) {
        let Some(allocation) = self.allocations.iter().find(|allocation| allocation.contains(&address)) else { return };
        let (place, start) = (Place { block, barriers, site, is_store }, address - allocation.start % SECTOR);
        let visit = self.visits.entry((place, thread)).or_default();
        self.requests.entry((place, thread / WARP, *visit)).or_default().push(start..start + bytes);
        *visit += 1;
    }

    /// Writes the line of a launch, whose bytes are scaled up from those of its `sampled` blocks.
    pub fn note(&self, kernel: &Path, [blocks, threads, sampled]: [u32; 3], multiply_adds: u64) {
        let [mut fetched, mut used, mut stored] = [0; 3];
        for ((place, ..), ranges) in &self.requests {
            let bytes: BTreeSet<_> = ranges.iter().cloned().flatten().collect();
            if place.is_store {
                stored += bytes.len();
            } else {
                used += bytes.len();
                fetched += SECTOR * bytes.iter().map(|byte| byte / SECTOR).collect::<BTreeSet<_>>().len();
            }
        }
        let [fetched, used, stored] = [fetched, used, stored].map(|bytes| bytes * blocks as usize / sampled as usize);
        let kernel = kernel.file_name().unwrap_or_default().display();
        let grid = format!(r#""kernel": "{kernel}", "blocks": {blocks}, "threads": {threads}"#);
        let bytes = format!(r#""fetched": {fetched}, "used": {used}, "stored": {stored}"#);
        note("launch", &format!(r#", {grid}, {bytes}, "multiply_adds": {multiply_adds}"#));
    }
}
