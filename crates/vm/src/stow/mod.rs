//! `.stow` files: a program with its weights, already packed. `docs/stow-format.md` specifies them.
//!
//! A new instruction or primitive gets its code in `schema`, and so does a new field of an old one.

mod container;
mod retarget;
mod schema;
mod unpacked;
mod wire;
mod write;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::{Devices, FileRange, Packing, Result, Source, WithContext, byte_size, ensure};
use tenstow_ir::bytecode::{MAX_RANK, MAX_READ};

use self::container::Container;
pub use self::container::{MAGIC, VERSION};
use self::schema::{StoredProgram, StoredWeight};
pub use self::write::write;
use crate::module::{MAX_VARIANTS, Module};

const MAX_DEVICES: usize = 256;
const MAX_PANEL_WIDTH: usize = 1024;

/// Whether the file at `path` starts as a `.stow` file does.
pub fn is_stow(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let read = |file: File| tenstow_core::sys::read_at(&file, 0, &mut start);
    path.is_file() && File::open(path).and_then(read).is_ok() && start == MAGIC
}

/// Opens a `.stow` file for `devices`, verifies all of it but its weights, and returns its variants.
pub fn open(path: &Path, devices: &Devices) -> Result<Vec<Module>> {
    let open = || {
        let file = File::open(path).context(|| "cannot open the model")?;
        let len = file.metadata().context(|| "cannot open the model")?.len();
        let file = Arc::new((file, path.to_owned()));
        read(Container::open(Arc::new(FileRange { file: Arc::clone(&file), start: 0 }), len, Some(file))?, devices)
    };
    open().context(|| path.display())
}

/// Opens a `.stow` file that is in memory, and verifies all of it but its weights.
pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, devices: &Devices) -> Result<Vec<Module>> {
    let len = bytes.as_ref().len() as u64;
    read(Container::open(Arc::new(bytes) as Arc<dyn Source>, len, None)?, devices)
}

fn read(Container { description, weights }: Container, devices: &Devices) -> Result<Vec<Module>> {
    let mut programs: Vec<StoredProgram> =
        wire::decode(&description, MAX_VARIANTS).context(|| "its program is malformed")?;
    // Each variant lists only the weights that it adds.
    let mut all = IndexVec::new();
    for program in &mut programs {
        check_limits(program).context(|| "its program is invalid")?;
        all.append(&mut program.weights);
        program.weights = all.clone();
        tenstow_ir::verify(program).context(|| "its program is invalid")?;
    }
    let names = |program: &'_ StoredProgram| program.outputs.iter().map(|spec| spec.name.clone()).collect::<Vec<_>>();
    let agree = programs[1..].iter().all(|program| names(program) == names(&programs[0]));
    ensure!(agree, InvalidModel, "its variants have different outputs");
    let (sections, mut modules) = (container::sections(weights, &all)?, Vec::new());
    for program in programs {
        modules.push(retarget::retarget(modules.last(), program, &sections, devices)?);
    }
    Ok(modules)
}

/// Refuses counts for which a reader would allocate far more than the file's size, and weights that cannot exist.
fn check_limits(program: &StoredProgram) -> Result<()> {
    ensure!(program.device_count < MAX_DEVICES, InvalidModel, "there is no device {}", program.device_count);
    let most = (MAX_READ + MAX_RANK) * (program.code.len() + program.expressions.len()) + program.dynamic_axes();
    let is_small = program.symbols <= most + (1 << 16) && program.storage_registers <= most;
    ensure!(is_small, InvalidModel, "it has more symbols or registers than it can use");
    for StoredWeight { dtype, shape, packing, .. } in &program.weights {
        ensure!(shape.len() <= MAX_RANK, InvalidModel, "there is no rank {}", shape.len());
        byte_size(*dtype, shape)?;
        if let Packing::Panels { width, batch_axes, interleaved } = *packing {
            let fits = (1..=MAX_PANEL_WIDTH).contains(&width) && batch_axes < shape.len() && !shape.contains(&0);
            let fits = fits && (!interleaved || shape.len() >= batch_axes + 2);
            ensure!(fits, InvalidModel, "a weight cannot be packed as it says");
        }
    }
    Ok(())
}
