//! The arenas and images that a session holds between runs, and the rules by which they shrink and are evicted.

use std::ops::{Index, IndexMut};
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;
use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Allocation, Block, Evict, Evictable, MemoryRange, Pool, Sizing};
use tenstow_core::{BadIndex, DeviceId, PerDevice, Result, WithContext, lock};

use crate::bind::{Binding, DevicePart, ImageId};
use crate::pools::Pools;

/// An arena is freed once this many runs in a row have used less than a quarter of it, unless it is small anyway.
const IDLE_RUNS: usize = 8;
const SMALL_BYTES: usize = 1 << 20;

/// Where sizes vary, an arena has at least this much to spare if that is free. Kernels choose their methods by their
/// shapes, so a smaller input can need a little more scratch than a larger one.
pub(super) const SPARE_BYTES: usize = 32 << 10;

/// How long a workspace keeps its arenas.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ArenaPolicy {
    /// Arenas stay for later runs, unless they are evicted or have long been too large.
    Evictable,
    /// The user has reserved the arenas, so they stay until the session is trimmed.
    Reserved,
    /// Arenas are cached blocks of the pool, which go back after the run. That suits an eager operation.
    PerRun,
    /// Each region gets just the arena that it needs, to the byte, as when a limit leaves no choice.
    PerRegion,
}

enum HeldImage {
    Block(Block),
    OverArena(Allocation),
}

#[derive(Default)]
struct Arena {
    block: Option<Block>,
    /// For how many runs in a row the arena has been much too large.
    idle_runs: usize,
    /// Whether the block was allocated for the region that is getting its memory, and so is not yet reserved.
    is_new: bool,
}

fn range(block: &Option<Block>) -> MemoryRange {
    block.as_ref().map(Block::range).unwrap_or_default()
}

/// A session's memory on one device.
pub(crate) struct DeviceWorkspace {
    pool: Arc<Pool>,
    policy: ArenaPolicy,
    /// The images are declared first, so that they are dropped before the arena that some lie over.
    images: IndexVec<ImageId, HeldImage>,
    /// The serial number of the binding that the images were made for.
    images_for: Option<u64>,
    arena: Arena,
    image_arena: Arena,
    /// Where kernels report a [`BadIndex`].
    report: Option<Block>,
    /// Whether an earlier region of the run may have kernels queued, which are not pending on the blocks.
    is_mid_run: bool,
}

impl DeviceWorkspace {
    /// The memory of the arena for buffers.
    pub fn arena(&self) -> MemoryRange {
        range(&self.arena.block)
    }

    /// The memory in which kernels report a bad index. It is empty if none can.
    pub fn report(&self) -> MemoryRange {
        range(&self.report)
    }

    /// The block in which kernels report a bad index. Whoever takes it leaves the next run to get another.
    pub fn report_block(&mut self) -> &mut Option<Block> {
        &mut self.report
    }

    pub fn image(&self, id: ImageId) -> MemoryRange {
        match &self.images[id] {
            HeldImage::Block(block) => block.range(),
            HeldImage::OverArena(allocation) => allocation.range(),
        }
    }

    /// Gets all that one part of a binding needs. What is too small goes first, so old and new are never held together.
    fn fit(&mut self, part: &DevicePart, serial: u64, wants_spare: bool) -> Result<()> {
        if self.images_for != Some(serial) && !self.images.is_empty() {
            self.drop_images()?;
        }
        let wants_spare = wants_spare && part.launches > 0;
        let arenas =
            [(&mut self.arena, part.arena_bytes, wants_spare), (&mut self.image_arena, part.image_arena_bytes, false)];
        for (arena, bytes, wants_spare) in arenas {
            if bytes > range(&arena.block).bytes || wants_spare && arena.block.is_none() {
                arena.block.iter().filter(|_| self.is_mid_run).try_for_each(|_| self.pool.drain())?;
                arena.block = None;
                let block = allocate_arena(&self.pool, bytes, self.policy, wants_spare);
                arena.block = Some(block.context(|| "no room for the arena")?);
                arena.is_new = true;
            }
            if bytes >= range(&arena.block).bytes / 4 {
                arena.idle_runs = 0;
            }
        }
        if part.needs_report && self.report.is_none() {
            self.report = Some(self.pool.reserve_page(size_of::<BadIndex>())?);
        }
        if self.images_for.is_none() && !part.images.is_empty() {
            self.make_images(part).context(|| "no room for the textures")?;
            self.images_for = Some(serial);
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    fn make_images(&mut self, part: &DevicePart) -> Result<()> {
        for need in &part.images {
            self.images.push(match (&need.over, self.pool.driver().images()) {
                (None, _) => HeldImage::Block(self.pool.reserve_image(need.image)?),
                // SAFETY: the binder has aligned the part and its rows, and the image is dropped before the arena.
                (Some(over), Some(images)) => HeldImage::OverArena(unsafe {
                    let rows = range(&self.image_arena.block).part(over.start, over.len());
                    images.over(need.image, rows, over.len() / need.image.height)?
                }),
                // A dry run's pool has no images, and these take no memory.
                (Some(_), None) => HeldImage::OverArena(Allocation::new(0, 0, ())),
            });
        }
        Ok(())
    }

    /// Frees the images, once the kernels of earlier regions have finished with them.
    fn drop_images(&mut self) -> Result<()> {
        if self.is_mid_run {
            self.pool.drain()?;
        }
        self.images_for = None;
        self.images.clear();
        Ok(())
    }

    /// Frees the arenas and the images unless they are reserved, and says whether there were any.
    fn free_arenas(&mut self) -> Result<bool> {
        let has_any = self.arena.block.is_some() || self.image_arena.block.is_some() || !self.images.is_empty();
        if self.policy == ArenaPolicy::Reserved || !has_any {
            return Ok(false);
        }
        self.drop_images()?;
        (self.arena, self.image_arena) = Default::default();
        Ok(true)
    }

    /// Frees all but what an earlier region or run has reserved, and says whether there was any.
    fn make_way(&mut self) -> Result<bool> {
        if self.policy != ArenaPolicy::Reserved || !(self.arena.is_new || self.image_arena.is_new) {
            return self.free_arenas();
        }
        self.drop_images()?;
        for arena in [&mut self.arena, &mut self.image_arena].into_iter().filter(|arena| arena.is_new) {
            *arena = Arena::default();
        }
        Ok(true)
    }

    /// Frees everything and ends any reservation. Any kernel that is still running is pending on its blocks.
    fn clear(&mut self) {
        if self.policy == ArenaPolicy::Reserved {
            self.policy = ArenaPolicy::Evictable;
        }
        self.images.clear();
        (self.images_for, self.arena, self.image_arena, self.report) = Default::default();
    }
}

fn allocate_arena(pool: &Arc<Pool>, bytes: usize, policy: ArenaPolicy, wants_spare: bool) -> Result<Block> {
    if policy == ArenaPolicy::PerRun {
        return pool.reserve(bytes);
    }
    // Rounding up to a size class means that rising shapes replace the arena only logarithmically often.
    let roomy = pool.round_up(bytes.saturating_add(2 * SPARE_BYTES - 1) / SPARE_BYTES * SPARE_BYTES);
    let free = pool.budget().limit().map_or(usize::MAX, |limit| limit.saturating_sub(pool.budget().held()));
    let has_room = roomy <= free.min(pool.driver().limits().largest_allocation);
    let bytes = if wants_spare && has_room { roomy } else { pool.round_up(bytes) };
    pool.make_room(bytes, Sizing::Exact);
    pool.alloc(bytes)
}

/// A device's workspace as its budget sees it. Each device has its own lock, so budgets never hide memory from each other.
struct Lockable {
    pool: Arc<Pool>,
    workspace: Mutex<DeviceWorkspace>,
}

impl Evict for Lockable {
    /// Evicts the arenas unless a run has them locked.
    fn evict(&self) -> bool {
        self.workspace.try_lock().is_ok_and(|mut workspace| workspace.free_arenas().unwrap_or(false))
    }
}

/// A session's memory on all its devices.
pub(crate) struct Workspace(PerDevice<Arc<Lockable>>);

impl Workspace {
    pub fn new(pools: &Pools, policy: ArenaPolicy) -> Self {
        let empty = |pool: &Arc<Pool>| {
            let (images, images_for, arena, image_arena, report, is_mid_run) = Default::default();
            let workspace = DeviceWorkspace {
                pool: pool.clone(),
                policy,
                images,
                images_for,
                arena,
                image_arena,
                report,
                is_mid_run,
            };
            let lockable = Arc::new(Lockable { pool: pool.clone(), workspace: Mutex::new(workspace) });
            if policy != ArenaPolicy::PerRun {
                pool.budget().register(Evictable::Arenas, &lockable);
            }
            lockable
        };
        Self(pools.all.iter().map(empty).collect())
    }

    /// Keeps the memory from being evicted. Only the holder of a lease may do that, since other runs wait only for those.
    #[inline]
    pub fn lock(&self) -> LockedWorkspace<'_> {
        let mut locked = LockedWorkspace(SmallVec::new());
        self.0.iter().for_each(|device| locked.0.push(lock(&device.workspace)));
        locked
    }

    /// Frees everything, reserved or not, between runs.
    pub fn clear(&mut self) {
        for device in &self.0 {
            let _budget = device.pool.budget().lock();
            lock(&device.workspace).clear();
            device.pool.driver().finish_frees();
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.clear();
    }
}

/// A [`Workspace`] while a run is using it.
pub(crate) struct LockedWorkspace<'a>(SmallVec<[MutexGuard<'a, DeviceWorkspace>; 2]>);

impl LockedWorkspace<'_> {
    #[inline]
    pub fn policy(&self) -> ArenaPolicy {
        self.0[0].policy
    }

    pub fn set_policy(&mut self, policy: ArenaPolicy) {
        self.0.iter_mut().for_each(|device| device.policy = policy);
    }

    /// Counts a run, and first frees the arenas if one has long been too large.
    pub(super) fn begin_run(&mut self) -> Result<()> {
        let mut is_idle = false;
        for DeviceWorkspace { arena, image_arena, .. } in self.0.iter_mut().map(|device| &mut **device) {
            for arena in [arena, image_arena] {
                is_idle |= arena.idle_runs >= IDLE_RUNS && range(&arena.block).bytes > SMALL_BYTES;
                arena.idle_runs += 1;
            }
        }
        if is_idle && self.free_arenas()? {
            self.0.iter().for_each(|device| device.pool.trim());
        }
        Ok(())
    }

    /// Frees the blocks in which kernels report a bad index, between runs.
    pub(super) fn release_reports(&mut self) {
        self.0.iter_mut().for_each(|device| device.report = None);
    }

    /// Prepares for a region to get its memory.
    #[inline]
    pub(super) fn begin_region(&mut self) -> Result<()> {
        self.0.iter_mut().for_each(|device| (device.arena.is_new, device.image_arena.is_new) = (false, false));
        if self.policy() == ArenaPolicy::PerRegion { self.free_arenas().map(drop) } else { Ok(()) }
    }

    /// Frees the arenas and the images for a region that is short of room, unless an earlier region or run has reserved
    /// them. Says whether there were any.
    pub(super) fn make_way(&mut self) -> Result<bool> {
        self.0.iter_mut().try_fold(false, |has_freed, device| Ok(device.make_way()? || has_freed))
    }

    /// Notes that a region has been launched, and that another follows.
    pub(super) fn leave_region(&mut self) {
        self.0.iter_mut().for_each(|device| device.is_mid_run = true);
    }

    /// Frees what no budget could evict later. The run's kernels have finished, or are pending on its blocks.
    pub(super) fn end_run(&mut self) {
        for device in &mut self.0 {
            device.is_mid_run = false;
            if device.policy == ArenaPolicy::PerRun {
                device.clear();
            }
        }
    }

    /// Gets the arenas and images that `binding` needs, and if it `wants_spare`, some room for other sizes.
    pub(super) fn fit(&mut self, binding: &Binding, wants_spare: bool) -> Result<()> {
        let wants_spare = wants_spare && self.policy() != ArenaPolicy::PerRun;
        self.0
            .iter_mut()
            .zip(&binding.devices)
            .try_for_each(|(device, part)| device.fit(part, binding.serial, wants_spare))
    }

    /// Frees the arenas and the images unless they are reserved, and says whether there were any.
    pub fn free_arenas(&mut self) -> Result<bool> {
        self.0.iter_mut().try_fold(false, |has_freed, device| Ok(device.free_arenas()? || has_freed))
    }

    /// Calls `visit` with each block that kernels reach. An image that lies over an arena is part of that arena's
    /// block.
    #[inline]
    pub fn visit_blocks(&self, mut visit: impl FnMut(&Block) -> Result<()>) -> Result<()> {
        for device in &self.0 {
            for block in [&device.arena.block, &device.image_arena.block, &device.report] {
                block.as_ref().map_or(Ok(()), &mut visit)?;
            }
            for image in &device.images {
                if let HeldImage::Block(block) = image {
                    visit(block)?;
                }
            }
        }
        Ok(())
    }
}

impl Index<DeviceId> for LockedWorkspace<'_> {
    type Output = DeviceWorkspace;

    fn index(&self, device: DeviceId) -> &DeviceWorkspace {
        &self.0[device.index()]
    }
}

impl IndexMut<DeviceId> for LockedWorkspace<'_> {
    fn index_mut(&mut self, device: DeviceId) -> &mut DeviceWorkspace {
        &mut self.0[device.index()]
    }
}
