//! The command line's grammar.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use tenstow::{CacheType, Decoder, DecoderBuilder, Device, MemoryLimit, Model, Precision, Result};
use tenstow_core::ensure;

use crate::model_folder;

/// Runs ONNX models, and says beforehand how much memory they need.
#[derive(Parser)]
#[command(name = "tenstow", bin_name = "tenstow", version)]
#[command(
    after_help = "`python -m tenstow swap SCRIPT` runs a Python program with Tenstow in the place of onnxruntime."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the devices of this machine
    Devices,
    /// Show a model's inputs, outputs and operators
    Inspect(Inspect),
    /// Run a model once
    Run(Run),
    /// Time a model
    Bench(Bench),
    /// Say how much memory a run needs, without running it
    Plan(Plan),
    /// Write a model as a .stow file, which starts at once
    Compile(Compile),
    /// Answer a prompt with a language model, or chat with it
    #[cfg(feature = "generate")]
    Generate(Generate),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    pub target: Target,
    /// Also list the compiled program
    #[arg(long)]
    pub bytecode: bool,
    /// Also read every weight, to prove that the files are whole
    #[arg(long)]
    pub verify: bool,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub files: InputFiles,
    /// Write the outputs here instead of printing their first values
    #[arg(short, long, value_name = "OUT.npz")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub job: Job,
    /// How many runs to time, after two that warm up
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub runs: u32,
    /// Also time each node
    #[arg(long)]
    pub profile: bool,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub job: Job,
    /// Plan a language model as a decoder that holds this many tokens, in place of inputs
    #[arg(long, value_name = "N", value_parser = token_count, conflicts_with_all = ["bundle", "singles", "shapes"])]
    pub context: Option<usize>,
    /// The type of the decoder's KV cache [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = cache_type(), requires = "context")]
    pub cache: Option<CacheType>,
    /// The most that a size which depends on data can be; the plan lists their names
    #[arg(long = "assume", value_name = "NAME=N", value_parser = named_bound, conflicts_with = "context")]
    pub assumed: Vec<(String, i64)>,
    /// Take the sizes that depend on data at the bounds that the model sets, as --assume does for those it doesn't name
    #[arg(long, conflicts_with = "context")]
    pub upper_bound: bool,
    /// Also draw the plan, as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    pub target: Target,
    /// The file to write
    #[arg(short, long, value_name = "OUT.stow")]
    pub output: PathBuf,
    /// Also hold the variant that these shapes need; a name that comes again starts another call
    #[arg(long = "shape", value_name = "NAME=8x128", value_parser = named_shape, num_args = 1.., conflicts_with = "decoder")]
    pub shapes: Vec<(String, Vec<usize>)>,
    /// Write a language model as a decoder runs it, for any context
    #[arg(long)]
    pub decoder: bool,
    /// The type of the decoder's KV cache [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = cache_type(), requires = "decoder")]
    pub cache: Option<CacheType>,
}

#[cfg(feature = "generate")]
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Generate {
    /// The text to answer; without it, each line of standard input is a turn of a chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = token_count)]
    pub max_tokens: usize,
    /// How freely tokens are drawn; 0 always takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = number_up_to(100.0))]
    pub temperature: f32,
    /// Draw only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = number_up_to(1.0))]
    pub top_p: f32,
    /// Make the draws repeat
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The most tokens that the model holds [default: the prompt and the reply, or 4096 in a chat]
    #[arg(long, value_name = "N", value_parser = token_count)]
    pub context: Option<usize>,
    /// The type of the KV cache [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = cache_type())]
    pub cache: Option<CacheType>,
    #[command(flatten)]
    pub target: Target,
}

/// A model with inputs, of which some may be only shapes.
#[derive(Args)]
pub struct Job {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub files: InputFiles,
    /// The shape of an input that no file gives
    #[arg(long = "shape", value_name = "NAME=8x128", value_parser = named_shape, num_args = 1..)]
    pub shapes: Vec<(String, Vec<usize>)>,
}

/// A model, and where it runs.
#[derive(Args)]
pub struct Target {
    /// An .onnx or .stow file, or a folder that holds one
    pub model: PathBuf,
    /// One of those that `tenstow devices` lists; several, with commas, split the model by layers
    #[arg(long, default_value = "cpu", value_delimiter = ',')]
    device: Vec<String>,
    /// Whether convolutions use textures; auto decides by the kind of device
    #[arg(long, default_value = "auto", value_parser = ["auto", "on", "off"])]
    textures: String,
    /// The type in which float32 matmuls and convolutions keep their weights; the device may multiply in it too
    #[arg(long, value_name = "TYPE", default_value = "f32", value_parser = precision())]
    precision: Precision,
    /// On CUDA, multiply matrices with Tenstow's own kernel even where cuBLAS is installed
    #[arg(long)]
    no_cublas: bool,
    /// On CUDA, let cuBLAS round the factors of float32 products to TF32
    #[arg(long, conflicts_with = "no_cublas")]
    tf32: bool,
    /// On CUDA, launch every kernel by itself instead of replaying CUDA graphs
    #[arg(long)]
    no_cuda_graphs: bool,
    /// On the CPU, convolve without Winograd's method, which can spread a huge value to nearby outputs
    #[arg(long)]
    no_winograd: bool,
    /// Read the weights of a .stow file instead of mapping them
    #[arg(long)]
    no_map: bool,
    /// CPU threads [default: all that the process may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The most memory that each device may hold, such as 64MiB, or auto for what is free [default: $TENSTOW_MEMORY_LIMIT]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<MemoryLimit>,
}

impl Target {
    /// Opens the named devices, and then their host unless it is among them.
    pub fn open_devices(&self) -> Result<Vec<Device>> {
        let mut devices = self.device.iter().map(|name| self.open(name)).collect::<Result<Vec<_>>>()?;
        for (index, device) in devices.iter().enumerate() {
            let is_new = devices[..index].iter().all(|other| other.name() != device.name());
            ensure!(is_new, InvalidInput, "device '{}' is named twice", device.name());
        }
        if devices.iter().all(|device| device.name() != "cpu") {
            devices.push(devices[0].host());
        }
        Ok(devices)
    }

    /// The file of the model, which may have been named by its folder.
    pub fn model_file(&self) -> Result<PathBuf> {
        model_folder::model_file(&self.model)
    }

    /// The model as a decoder, which runs on the first of the devices.
    pub fn decoder(&self, context: usize, cache: Option<CacheType>) -> Result<DecoderBuilder> {
        ensure!(
            self.device.len() == 1,
            Unsupported,
            "a decoder runs on one device, but {} are named",
            self.device.len()
        );
        let builder = Decoder::builder(self.model_file()?, context);
        Ok(cache.into_iter().fold(builder, DecoderBuilder::cache))
    }

    /// Loads the model onto those of `devices` that `--device` names.
    pub fn load(&self, devices: &[Device]) -> Result<Model> {
        Model::load_split(self.model_file()?, &devices.iter().take(self.device.len()).collect::<Vec<_>>())
    }

    fn open(&self, name: &str) -> Result<Device> {
        let builder = Device::builder(name).cublas(!self.no_cublas).tf32(self.tf32).winograd(!self.no_winograd);
        let builder = builder.cuda_graphs(!self.no_cuda_graphs).precision(self.precision);
        let mut builder = builder.map_weights(!self.no_map);
        if self.textures != "auto" {
            builder = builder.textures(self.textures == "on");
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads.into());
        }
        if let Some(limit) = self.memory_limit.map_or_else(MemoryLimit::from_environment, |given| Ok(Some(given)))? {
            builder = builder.limit(limit);
        }
        builder.open()
    }
}

#[derive(Args)]
pub struct InputFiles {
    /// An .npz or .safetensors file of named inputs, or a folder of input_N.pb files
    #[arg(long = "inputs", value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// One input; repeat the flag for more
    #[arg(short = 'i', long = "input", allow_hyphen_values = true, value_name = "NAME=FILE.npy")]
    pub singles: Vec<OsString>,
}

fn token_count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a number of tokens, from 1 on")
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| name.parse::<Precision>())
}

fn cache_type() -> impl TypedValueParser<Value = CacheType> {
    PossibleValuesParser::new(["f32", "f16", "int8"]).try_map(|name| name.parse::<CacheType>())
}

#[cfg(feature = "generate")]
fn number_up_to(most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
        number.ok_or_else(|| format!("expected a number from 0 to {most}"))
    }
}

fn named_shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) = text.rsplit_once('=').ok_or("expected NAME=SIZES, such as input_ids=8x128")?;
    let size = |size: &str| size.parse().map_err(|_| format!("expected sizes such as 8x128, but got '{sizes}'"));
    let shape = if sizes.is_empty() { Ok(Vec::new()) } else { sizes.split(['x', ',']).map(size).collect() };
    Ok((name.into(), shape?))
}

fn named_bound(text: &str) -> Result<(String, i64), String> {
    let (name, bound) = text.rsplit_once('=').ok_or("expected NAME=N, such as frames=2000")?;
    Ok((name.into(), bound.parse().map_err(|_| format!("expected a whole number, but got '{bound}'"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_follows_the_last_equals_sign() {
        assert_eq!(named_shape("a=b=8x128"), Ok(("a=b".into(), vec![8, 128])));
        assert_eq!(named_shape("rate="), Ok(("rate".into(), vec![])));
        assert!(named_shape("ids=8x").is_err());
    }
}
