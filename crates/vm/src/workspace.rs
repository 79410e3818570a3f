//! The memory that a session holds between runs.

use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;
use tenstow_core::memory::{Allocation, Block, Budget, MemoryRange, Pool, Reclaim};
use tenstow_core::{BadIndex, Result, WithContext, lock};

use crate::binding::Binding;

/// An arena goes back once this many runs in a row have used less than a quarter of it, unless it is small anyway.
const IDLE_RUNS: usize = 8;
const SMALL_BYTES: usize = 1 << 20;

enum HeldImage {
    Own(Block),
    OverArena(Allocation),
}

#[derive(Default)]
struct Arena {
    block: Option<Block>,
    /// For how many runs in a row it has been much too large.
    idle_runs: usize,
}

/// The buffers on one device.
#[derive(Default)]
struct Buffers {
    /// For buffers, and for images.
    arenas: [Arena; 2],
    /// For a [`BadIndex`].
    report: Option<Block>,
}

fn region(block: &Option<Block>) -> MemoryRange {
    block.as_ref().map(Block::range).unwrap_or_default()
}

pub(crate) struct Workspace {
    /// Whether arenas are cached blocks of the pool, which suits a single run.
    pub borrows_arenas: bool,
    /// Whether the user has reserved the arenas, so that they stay.
    pub is_reserved: bool,
    /// The images of the binding with this serial number. They go before the arenas that some lie over.
    images: Vec<HeldImage>,
    images_for: Option<u64>,
    /// One for each device.
    devices: Vec<(Arc<Pool>, Buffers)>,
}

/// A workspace that its budgets may empty while no run has it locked.
pub(crate) struct Shared {
    workspace: Mutex<Workspace>,
    pools: SmallVec<[Arc<Pool>; 2]>,
}

impl Shared {
    pub fn new(pools: &[Arc<Pool>]) -> Self {
        Self { workspace: Mutex::new(Workspace::new(pools)), pools: pools.into() }
    }

    /// Only a run that has its turn may lock it, or a [release](Shared::releasing). Others would hide it from the budgets.
    pub fn lock(&self) -> MutexGuard<'_, Workspace> {
        lock(&self.workspace)
    }

    pub fn releasing(&self, release: impl FnOnce() -> bool) -> bool {
        Budget::releasing(self.pools.iter().map(|pool| pool.budget()), release)
    }
}

impl Reclaim for Shared {
    fn release(&self) -> bool {
        self.releasing(|| self.workspace.try_lock().is_ok_and(|mut workspace| workspace.shed().unwrap_or(false)))
    }
}

impl Workspace {
    fn new(pools: &[Arc<Pool>]) -> Self {
        let devices = pools.iter().map(|pool| (Arc::clone(pool), Buffers::default())).collect();
        Self { borrows_arenas: false, is_reserved: false, images: Vec::new(), images_for: None, devices }
    }

    /// Counts a run, and first gives back the arenas if they have long been too large.
    pub fn begin_run(&mut self) -> Result<()> {
        let mut is_idle = false;
        for arena in self.devices.iter_mut().flat_map(|(_, own)| &mut own.arenas) {
            is_idle |= arena.idle_runs >= IDLE_RUNS && region(&arena.block).bytes > SMALL_BYTES;
            arena.idle_runs += 1;
        }
        if is_idle && self.shed()? {
            self.devices.iter().for_each(|(pool, _)| pool.trim());
        }
        Ok(())
    }

    /// Gives back the arenas and the images unless they are reserved, and says whether there were any.
    pub fn shed(&mut self) -> Result<bool> {
        let has_arenas = self.devices.iter().flat_map(|(_, own)| &own.arenas).any(|arena| arena.block.is_some());
        if self.is_reserved || !has_arenas && self.images.is_empty() {
            return Ok(false);
        }
        self.drop_images()?;
        self.devices.iter_mut().for_each(|(_, own)| own.arenas = Default::default());
        Ok(true)
    }

    /// Gives back everything, reserved or not, between runs. Says whether there was anything.
    pub fn clear(&mut self) -> bool {
        let has_memory = self.buffers().next().is_some() || !self.images.is_empty();
        (self.is_reserved, self.images_for) = (false, None);
        self.images.clear();
        self.devices.iter_mut().for_each(|(_, own)| *own = Buffers::default());
        has_memory
    }

    /// The kernels of earlier regions may still be running.
    fn drop_images(&mut self) -> Result<()> {
        self.devices.iter().try_for_each(|(pool, _)| pool.drain())?;
        self.images_for = None;
        self.images.clear();
        Ok(())
    }

    /// Gets all that `binding` needs. What is too small goes first, so that old and new are never held together.
    pub fn fit(&mut self, binding: &Binding) -> Result<()> {
        if self.images_for != Some(binding.serial) && !self.images.is_empty() {
            self.drop_images()?;
        }
        for ((pool, Buffers { arenas, report }), share) in self.devices.iter_mut().zip(&binding.shares) {
            for (arena, bytes) in arenas.iter_mut().zip([share.arena_bytes, share.image_arena_bytes]) {
                if bytes > region(&arena.block).bytes {
                    pool.drain()?;
                    arena.block = None;
                    arena.block =
                        Some(Self::arena_of(pool, bytes, self.borrows_arenas).context(|| "no room for the arena")?);
                }
                if bytes >= region(&arena.block).bytes / 4 {
                    arena.idle_runs = 0;
                }
            }
            if share.needs_report && report.is_none() {
                *report = Some(pool.reserve(size_of::<BadIndex>())?);
            }
        }
        if self.images_for.is_none() && !binding.images.is_empty() {
            self.make_images(binding).context(|| "no room for the textures")?;
            self.images_for = Some(binding.serial);
        }
        Ok(())
    }

    fn arena_of(pool: &Arc<Pool>, bytes: usize, is_borrowed: bool) -> Result<Block> {
        if is_borrowed {
            return pool.reserve(bytes);
        }
        // Rounding up to a size class means that rising shapes replace it only logarithmically often.
        let bytes = pool.round_up(bytes);
        pool.make_room(bytes, true);
        pool.alloc(bytes)
    }

    #[allow(unsafe_code)]
    fn make_images(&mut self, binding: &Binding) -> Result<()> {
        for need in &binding.images {
            let (pool, Buffers { arenas: [_, arena], .. }) = &self.devices[need.device];
            self.images.push(match (&need.over, pool.driver().images()) {
                (None, _) => HeldImage::Own(pool.reserve_image(need.image)?),
                // SAFETY: the binder has aligned the part and its rows, and the image is dropped before the arena.
                (Some(part), Some(images)) => HeldImage::OverArena(unsafe {
                    let rows = region(&arena.block).part(part.start, part.len());
                    images.over(need.image, rows, part.len() / need.image.height)?
                }),
                // A plan's pool has no images, and these take no memory.
                (Some(_), None) => HeldImage::OverArena(Allocation::new(0, 0, ())),
            });
        }
        Ok(())
    }

    pub fn arena(&self, device: usize) -> MemoryRange {
        region(&self.devices[device].1.arenas[0].block)
    }

    pub fn report(&self, device: usize) -> MemoryRange {
        region(&self.devices[device].1.report)
    }

    pub fn image(&self, index: usize) -> MemoryRange {
        match &self.images[index] {
            HeldImage::Own(block) => block.range(),
            HeldImage::OverArena(allocation) => allocation.range(),
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Block> {
        self.devices.iter().flat_map(|(_, own)| [&own.arenas[0].block, &own.arenas[1].block, &own.report]).flatten()
    }
}
