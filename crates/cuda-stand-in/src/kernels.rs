//! Runs kernels. A cubin cannot run here, so its source, which is its key in Tenstow's kernel cache, is compiled again
//! as C++ for the host.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use libloading::Library;

use crate::cubin::Cubin;

type Entry = unsafe extern "C" fn(u32, u32, *const *const u8);

/// Runs a kernel on the host, and compiles it first if this is its first launch.
///
/// # Safety
/// The arguments match the kernel, with addresses of the host for those of the card, and it stays within their memory.
pub unsafe fn run(cubin: &Cubin, blocks: u32, threads: u32, arguments: &[Vec<u8>]) -> Result<(), String> {
    static LOADED: Mutex<BTreeMap<Vec<u8>, Entry>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock().map_err(|cause| cause.to_string())?;
    if !loaded.contains_key(&cubin.contents) {
        loaded.insert(cubin.contents.clone(), load(cubin).map_err(|cause| format!("a kernel cannot run: {cause}"))?);
    }
    let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).collect();
    // SAFETY: by the contract above. The lock keeps the kernel's statics, which are its shared memory, to one launch.
    unsafe { loaded[&cubin.contents](blocks, threads, pointers.as_ptr()) };
    Ok(())
}

fn load(cubin: &Cubin) -> Result<Entry, Box<dyn Error>> {
    let cache = PathBuf::from(std::env::var_os("TENSTOW_CACHE_DIR").ok_or("TENSTOW_CACHE_DIR is not set")?);
    let source = source_of(cubin, &cache).ok_or("its source is not in the cache")?;
    let (header, has_barriers) = (include_str!("cuda_on_host.h"), cubin.shared_bytes > 0);
    let text = format!("{header}{source}\nEXPORT_KERNEL(run, {has_barriers})\n");
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let path = cache.join("stand-in").join(format!("{:016x}.so", hasher.finish()));
    if !path.exists() {
        compile(&text, &path)?;
    }
    // SAFETY: the library has no initialisers and is never unloaded, and the header gives the function this signature.
    Ok(unsafe { *Box::leak(Box::new(Library::new(&path)?)).get("launch")? })
}

/// Finds a cubin's source in the kernel cache. An entry there is a checksum, a line that names the card, the source, a
/// line of sizes, and the cubin.
fn source_of(cubin: &Cubin, cache: &Path) -> Option<String> {
    type SourceAndImage = (String, Vec<u8>);
    static ENTRIES: Mutex<BTreeMap<PathBuf, Option<SourceAndImage>>> = Mutex::new(BTreeMap::new());
    let read = |path: &PathBuf| {
        let file = std::fs::read(path).ok()?;
        let entry = file.get(8..)?.strip_prefix(b"// sm_")?;
        let (text, image) = entry.split_at(entry.windows(4).position(|start| start == b"\x7fELF")?);
        let (source, _) = str::from_utf8(text).ok()?.split_once('\n')?.1.trim_end().rsplit_once('\n')?;
        Some((source.to_owned(), image.to_vec()))
    };
    let mut entries = ENTRIES.lock().ok()?;
    for path in cache.read_dir().ok()?.flatten().map(|file| file.path()) {
        entries.entry(path).or_insert_with_key(read);
    }
    entries.values().flatten().find(|(_, image)| image.starts_with(&cubin.contents)).map(|(source, _)| source.clone())
}

fn compile(text: &str, path: &Path) -> Result<(), Box<dyn Error>> {
    // Other test programs may be compiling the same kernel.
    let [source, built] = ["cc", "tmp"].map(|kind| path.with_extension(format!("{}.{kind}", std::process::id())));
    std::fs::create_dir_all(path.parent().ok_or("the cache has no folder")?)?;
    std::fs::write(&source, text)?;
    // A card faults on a misaligned access, and so does this.
    let flags = "-std=c++17 -O1 -w -shared -fPIC -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error -o";
    let output =
        Command::new("c++").env_remove("LD_PRELOAD").args(flags.split(' ')).args([&built, &source]).output()?;
    if !output.status.success() {
        return Err(format!("cuda_on_host.h may lack something: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    std::fs::rename(built, path)?;
    Ok(std::fs::remove_file(source)?)
}
