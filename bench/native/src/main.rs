//! The native parts of the comparison: timing rten, the machine's limits, and a command's peak memory. Each command
//! prints one JSON object.

mod limits;

use std::error::Error;
use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Instant;

use npyz::NpyFile;
use rten::{Model, Value};

type Outcome = Result<String, Box<dyn Error>>;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let report = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rten", model, inputs, runs] => time_rten(model, inputs, runs.parse()?)?,
        ["resident", program, arguments @ ..] => with_resident_bytes(program, arguments)?,
        ["limits", threads] => limits::measure(threads.parse()?),
        _ => return Err("expected: rten MODEL INPUTS RUNS | resident COMMAND.. | limits THREADS".into()),
    };
    println!("{report}");
    Ok(())
}

fn time_rten(model: &str, inputs: &str, runs: usize) -> Outcome {
    let (model, mut archive) = (Model::load_file(model)?, zip::ZipArchive::new(File::open(inputs)?)?);
    let mut inputs = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        let node = model.node_id(String::from_utf8_lossy(member.name_raw()).trim_end_matches(".npy"))?;
        let array = NpyFile::new(member)?;
        let shape: Vec<_> = array.shape().iter().map(|&size| size as usize).collect();
        let value = match array.try_data::<f32>() {
            Ok(floats) => Value::from_shape(shape, floats.collect::<Result<_, _>>()?)?,
            // rten holds `int64` as `int32`.
            Err(array) => Value::from_shape(shape, array.into_vec::<i64>()?.iter().map(|&n| n as i32).collect())?,
        };
        inputs.push((node, value));
    }
    let mut times = Vec::new();
    for _ in 0..runs + 2 {
        let start = Instant::now();
        model.run(inputs.iter().map(|(node, value)| (*node, value.into())).collect(), model.output_ids(), None)?;
        times.push(start.elapsed());
    }
    times[2..].sort();
    Ok(format!(r#"{{"median_ms": {}}}"#, times[2 + runs / 2].as_secs_f64() * 1e3))
}

/// Adds a command's peak resident memory to its report. A child of Python would start from Python's own peak.
fn with_resident_bytes(program: &str, arguments: &[&str]) -> Outcome {
    let output = Command::new(program).args(arguments).stderr(Stdio::inherit()).output()?;
    let fields = str::from_utf8(&output.stdout)?.strip_prefix('{').ok_or("the command printed no report")?;
    // SAFETY: zeros are a valid `rusage`, and the call writes only that.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    Ok(format!(r#"{{"resident": {}, {fields}"#, usage.ru_maxrss * 1024))
}
