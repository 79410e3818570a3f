//! Ranks sentences by how close their meaning is to a query, with MiniLM.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Error, Result, bail};
use clap::Parser;
use tenstow::{Device, Input, Model};
use tenstow_examples::model_file;
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";
const MAX_TOKENS: usize = 256;

/// Ranks sentences by how close their meaning is to a query.
#[derive(Parser)]
struct Arguments {
    query: String,
    #[arg(required = true)]
    sentences: Vec<String>,
    /// A folder with model.onnx and tokenizer.json, in place of the download
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { query, sentences, model } = Arguments::parse();
    let file = |name| model_file(model.as_deref(), REPOSITORY, name);

    let tokenizer = Tokenizer::from_file(file("tokenizer.json")?);
    let mut tokenizer = tokenizer.map_err(Error::msg).context("cannot read tokenizer.json")?;
    let truncation = TruncationParams { max_length: MAX_TOKENS, ..Default::default() };
    tokenizer.with_padding(Some(PaddingParams::default())).with_truncation(Some(truncation)).map_err(Error::msg)?;
    let texts: Vec<&str> = [&query].into_iter().chain(&sentences).map(String::as_str).collect();
    let batch = tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
    let stack = |field: fn(&Encoding) -> &[u32]| batch.iter().flat_map(field).map(|&x| x.into()).collect::<Vec<i64>>();
    let shape = [batch.len(), batch[0].len()];

    let cpu = Device::cpu();
    let mut session = Model::load(file("onnx/model.onnx")?, &cpu)?.session()?;
    let outputs = session.run(&[
        ("input_ids", Input::from_slice(&stack(Encoding::get_ids), &shape)),
        ("attention_mask", Input::from_slice(&stack(Encoding::get_attention_mask), &shape)),
        ("token_type_ids", Input::from_slice(&stack(Encoding::get_type_ids), &shape)),
    ])?;
    let &[_, tokens @ (1..), width @ (1..)] = outputs[0].shape() else {
        bail!("expected a vector for each token, but the model gave {:?}", outputs[0]);
    };
    let states = outputs[0].read(&cpu)?.as_slice::<f32>()?.chunks(tokens * width);
    let mut embeddings = states.zip(&batch).map(|(states, text)| embed(states, text.get_attention_mask(), width));

    let query = embeddings.next().context("the model gave no embedding")?;
    let mut ranking: Vec<_> = embeddings.map(|embedding| dot(&query, &embedding)).zip(&sentences).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (cosine, sentence) in ranking {
        writeln!(stdout(), "{cosine:6.3}  {sentence}")?;
    }
    Ok(())
}

/// The mean of the tokens that are not padding, scaled to length one.
fn embed(states: &[f32], mask: &[u32], width: usize) -> Vec<f32> {
    let mut sum = vec![0.0; width];
    for (state, _) in states.chunks(width).zip(mask).filter(|&(_, &kept)| kept == 1) {
        sum.iter_mut().zip(state).for_each(|(total, value)| *total += value);
    }
    let length = dot(&sum, &sum).sqrt();
    sum.iter().map(|value| value / length).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
