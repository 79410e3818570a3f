//! Says what a photo shows, with ResNet-50.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};
use serde_json::from_value;
use tenstow::{Device, Input, Model, ops};
use tenstow_examples::{model_file, read_json};

const REPOSITORY: &str = "Xenova/resnet-50";
const SIDE: u32 = 224;

/// Prints the five likeliest labels of a photo.
#[derive(Parser)]
struct Arguments {
    /// A JPEG or PNG file
    photo: PathBuf,
    /// A folder with model.onnx, config.json and preprocessor_config.json, in place of the download
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { photo, model } = Arguments::parse();
    let file = |name| model_file(model.as_deref(), REPOSITORY, name);
    let photo = open_upright(&photo).with_context(|| format!("cannot read the photo {}", photo.display()))?;

    let config = read_json(&file("config.json")?)?;
    let recipe = read_json(&file("preprocessor_config.json")?)?;
    let by_channel = |key| from_value::<[f32; 3]>(recipe[key].clone()).context(format!("{key} must be three numbers"));
    let (mean, deviation) = (by_channel("image_mean")?, by_channel("image_std")?);
    let square = centre(&photo, recipe["crop_pct"].as_f64().unwrap_or(1.0));
    let plane = |c: usize| square.pixels().map(move |pixel| (f32::from(pixel[c]) / 255.0 - mean[c]) / deviation[c]);
    let pixels: Vec<f32> = (0..3).flat_map(plane).collect();

    let cpu = Device::cpu();
    let model = Model::load(file("onnx/model.onnx")?, &cpu)?;
    let input = model.inputs().pop().context("the model takes no input")?;
    let shape = [1, 3, SIDE as usize, SIDE as usize];
    let outputs = model.session()?.run(&[(&input.name, Input::from_slice(&pixels, &shape))])?;
    let probabilities = ops::softmax(&cpu, &outputs[0], 1)?;

    let mut ranking: Vec<_> = probabilities.read(&cpu)?.as_slice::<f32>()?.iter().enumerate().collect();
    ranking.sort_by(|a, b| b.1.total_cmp(a.1));
    for (class, probability) in ranking.into_iter().take(5) {
        let label = config["id2label"][class.to_string()].as_str();
        let label = label.with_context(|| format!("config.json has no label for class {class}"))?;
        writeln!(stdout(), "{:5.1}%  {label}", probability * 100.0)?;
    }
    Ok(())
}

/// Cameras store a photo as the sensor lay, with a note of how to turn it.
fn open_upright(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);
    Ok(photo)
}

/// The middle square that spans `fraction` of the shorter side, at the model's size.
fn centre(photo: &DynamicImage, fraction: f64) -> RgbImage {
    let (width, height) = (photo.width(), photo.height());
    let side = (f64::from(width.min(height)) * fraction.clamp(0.1, 1.0)).ceil() as u32;
    let square = photo.crop_imm((width - side) / 2, (height - side) / 2, side, side);
    square.resize_exact(SIDE, SIDE, FilterType::CatmullRom).into_rgb8()
}
