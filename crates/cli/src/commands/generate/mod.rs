//! `tenstow generate`: answers a prompt, or chats on standard input.

mod generator;
mod output;
mod sampler;
mod template;
mod tokenizer;

use std::io::{self, IsTerminal, Write};

use tenstow::{Decoder, Device, Result};
use tenstow_core::{WithContext, ensure};

use self::generator::{Generator, check_prompt};
use self::output::{Output, note};
use self::sampler::Sampler;
use self::template::ChatTemplate;
use self::tokenizer::Tokenizer;
use crate::arguments::Generate;
use crate::model_folder::ModelFolder;
use crate::report::Failure;

/// The context of a chat, unless the flag or the memory limit says otherwise.
const CHAT_CONTEXT: usize = 4096;

pub fn run(arguments: &Generate, as_json: bool) -> Result<(), Failure> {
    let file = arguments.target.model_file()?;
    file.metadata().context(|| file.display())?;
    let folder = ModelFolder::of(&file);
    let prompter = Prompter { tokenizer: Tokenizer::read(&folder)?, template: ChatTemplate::read(&folder)? };
    let prompt = arguments.prompt.as_ref().map(|prompt| prompter.tokens(std::slice::from_ref(prompt))).transpose()?;

    let devices = arguments.target.open_devices()?;
    let decoder = open(arguments, &devices[0], prompt.as_deref())?;
    let Generate { temperature, top_p, seed, max_tokens, .. } = *arguments;
    if temperature == 0.0 && (top_p < 1.0 || seed.is_some()) {
        note("--top-p and --seed have no effect at --temperature 0, which always takes the likeliest token");
    }
    let output = Output { as_json, devices: &devices, context: decoder.context() };
    let mut generator =
        Generator::new(decoder, &prompter.tokenizer, Sampler::new(temperature, top_p, seed), max_tokens);
    let mut answer = |prompt: &[u32]| {
        let reply = generator.reply(prompt, prompter.template.is_none(), |piece| output.piece(piece))?;
        output.finish(&reply)?;
        Ok(reply.text)
    };
    match prompt {
        Some(prompt) => answer(&prompt).map(drop),
        None => chat(&prompter, output.context, max_tokens, answer),
    }
}

/// Opens the decoder with the context that was asked for, or else with one that suits the prompt and the limit.
fn open(arguments: &Generate, device: &Device, prompt: Option<&[u32]>) -> Result<Decoder> {
    let builder = |context| arguments.target.decoder(context, arguments.cache);
    if let Some(context) = arguments.context {
        prompt.map_or(Ok(()), |prompt| check_prompt(prompt, context))?;
        return builder(context)?.open(device);
    }
    let mut context = prompt.map_or(CHAT_CONTEXT, |prompt| prompt.len().saturating_add(arguments.max_tokens));
    if device.memory().limit_bytes.is_some() {
        let plan = builder(context)?.plan(device)?;
        // Room that the KV cache takes is room that the weights lose, so a context that must shrink takes half of it.
        if let Some(longest) = plan.longest_context.filter(|_| !plan.fits) {
            let least = prompt.map_or(1, <[u32]>::len);
            context = least + longest.saturating_sub(least) / 2;
            if least <= longest {
                note(format_args!(
                    "the context is {context} tokens; --context can raise it to {longest} under this limit"
                ));
            }
        }
    }
    builder(context)?.open(device)
}

/// Makes a model's prompts from messages.
struct Prompter {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
}

impl Prompter {
    /// The prompt for a reply to the last of `messages`. Without a template, that is the text of that message alone.
    fn tokens(&self, messages: &[String]) -> Result<Vec<u32>> {
        let last = messages.last().map_or("", String::as_str);
        ensure!(!last.trim().is_empty(), InvalidInput, "the prompt is empty");
        match &self.template {
            Some(template) => self.tokenizer.encode_chat(&template.render(messages)?),
            None => self.tokenizer.encode_plain(last),
        }
    }
}

/// Answers each line of standard input.
fn chat(
    prompter: &Prompter,
    context: usize,
    max_tokens: usize,
    mut answer: impl FnMut(&[u32]) -> Result<String, Failure>,
) -> Result<(), Failure> {
    let is_interactive = io::stdin().is_terminal();
    if prompter.template.is_none() {
        note("the model has no chat template, so each line is a text of its own to continue");
    }
    let longest_prompt = context - max_tokens.min(context / 4);
    let mut messages = Vec::new();
    while let Some(line) = next_line(is_interactive)? {
        let mut turn = [&messages[..], &[line]].concat();
        let mut prompt = prompter.tokens(&turn)?;
        while prompt.len() > longest_prompt && turn.len() > 1 {
            turn.drain(..2);
            prompt = prompter.tokens(&turn)?;
        }
        if let Err(refusal) = check_prompt(&prompt, context)
            && is_interactive
        {
            note(refusal);
            continue;
        }
        if turn.len() <= messages.len() && prompt.len() <= context {
            note(format_args!("the context of {context} is full, so the model forgets the start of the chat"));
        }
        turn.push(answer(&prompt)?);
        if prompter.template.is_some() {
            messages = turn;
        }
    }
    Ok(())
}

/// The next line of standard input that is not blank.
fn next_line(is_interactive: bool) -> Result<Option<String>> {
    let show = |text: &str| _ = is_interactive && io::stderr().write_all(text.as_bytes()).is_ok();
    loop {
        show("> ");
        let Some(line) = io::stdin().lines().next().transpose().context(|| "cannot read standard input")? else {
            show("\n");
            return Ok(None);
        };
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            return Ok(Some(line.into()));
        }
    }
}
