//! Runs kernels. A cubin cannot run here, so its source, which is its key in Tenstow's kernel cache, is compiled again
//! as C++ for the host.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use libloading::Library;

use crate::audit::{self, Access, Meter};
use crate::cubin::Cubin;

type Entry =
    unsafe extern "C" fn(u32, u32, *const *const u8, &mut Meter, extern "C" fn(&mut Meter, &Access), u32) -> u64;

/// The most blocks of a launch whose accesses an audit looks at.
const SAMPLED_BLOCKS: u32 = 7;

/// Runs a kernel on the host, and compiles it first if this is its first launch.
///
/// # Safety
/// The arguments match the kernel, with addresses of the host for those of the card, and it stays within their memory.
pub unsafe fn run(
    cubin: &Cubin,
    blocks: u32,
    threads: u32,
    arguments: &[Vec<u8>],
    mut meter: Meter,
) -> Result<(), String> {
    static LOADED: Mutex<BTreeMap<Vec<u8>, (Entry, PathBuf)>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock().map_err(|cause| cause.to_string())?;
    if !loaded.contains_key(&cubin.contents) {
        loaded.insert(cubin.contents.clone(), load(cubin).map_err(|cause| format!("a kernel cannot run: {cause}"))?);
    }
    let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).collect();
    let ((entry, cached), period) = (&loaded[&cubin.contents], blocks.div_ceil(SAMPLED_BLOCKS));
    // SAFETY: by the contract above. The lock keeps the kernel's statics, which are its shared memory, to one launch.
    let multiply_adds = unsafe { entry(blocks, threads, pointers.as_ptr(), &mut meter, Meter::record, period) };
    meter.note(cached, [blocks, threads, blocks.div_ceil(period)], multiply_adds);
    Ok(())
}

/// The kernel on the host, and its entry in the kernel cache.
fn load(cubin: &Cubin) -> Result<(Entry, PathBuf), Box<dyn Error>> {
    let cache = PathBuf::from(std::env::var_os("TENSTOW_CACHE_DIR").ok_or("TENSTOW_CACHE_DIR is not set")?);
    let (cached, source) = source_of(cubin, &cache).ok_or("its source is not in the cache")?;
    let (header, has_barriers) = (include_str!("cuda_on_host.h"), cubin.shared_bytes > 0);
    let meter = if audit::is_on() { include_str!("meter.h") } else { "" };
    let text = format!("{header}{meter}{source}\nEXPORT_KERNEL(run, {has_barriers})\n");
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let path = cache.join("stand-in").join(format!("{:016x}.so", hasher.finish()));
    if !path.exists() {
        compile(&text, &path)?;
    }
    // SAFETY: the library has no initialisers and is never unloaded, and the header gives the function this signature.
    Ok((unsafe { *Box::leak(Box::new(Library::new(&path)?)).get("launch")? }, cached))
}

/// Finds a cubin's entry in the kernel cache, and its source. An entry is a checksum, a line that names the card, the source, a
/// line of sizes, and the cubin.
fn source_of(cubin: &Cubin, cache: &Path) -> Option<(PathBuf, String)> {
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
    entries.iter().find_map(|(path, entry)| {
        let (source, image) = entry.as_ref()?;
        image.starts_with(&cubin.contents).then(|| (path.clone(), source.clone()))
    })
}

fn compile(text: &str, path: &Path) -> Result<(), Box<dyn Error>> {
    // Other test programs may be compiling the same kernel.
    let [source, built] = ["cc", "tmp"].map(|kind| path.with_extension(format!("{}.{kind}", std::process::id())));
    std::fs::create_dir_all(path.parent().ok_or("the cache has no folder")?)?;
    std::fs::write(&source, text)?;
    let flags = "-std=c++17 -O1 -w -shared -fPIC -fwrapv -fno-strict-aliasing -U_FORTIFY_SOURCE";
    let checks = match audit::is_on() {
        // The calls go to `meter.h`, and not to another library's functions of the same name.
        true => {
            "-fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 \
            --param=asan-globals=0 -Wl,-Bsymbolic"
        }
        // A card faults on a misaligned access, and so does this.
        false => "-fsanitize=alignment -fsanitize-undefined-trap-on-error",
    };
    let mut compiler = Command::new("c++");
    compiler.env_remove("LD_PRELOAD").args(flags.split(' ')).args(checks.split(' '));
    let output = compiler.arg("-o").args([&built, &source]).output()?;
    if !output.status.success() {
        return Err(format!("cuda_on_host.h may lack something: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    std::fs::rename(built, path)?;
    Ok(std::fs::remove_file(source)?)
}
