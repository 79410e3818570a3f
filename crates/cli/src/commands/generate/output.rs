//! Prints a reply as it comes, and then what it took.

use std::io::{self, Write};

use serde_json::json;
use tenstow::Device;
use tenstow_core::text;

use super::generator::{Pace, Reply, Stop};
use crate::report::Report;

pub struct Output<'a> {
    pub as_json: bool,
    pub devices: &'a [Device],
    pub context: usize,
}

pub fn note(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "note: {message}");
}

impl Output<'_> {
    /// Prints a piece of a reply. Its lines and tabs stay, and whatever else could steer a terminal is escaped.
    pub fn piece(&self, piece: &str) -> io::Result<()> {
        if self.as_json {
            return Ok(());
        }
        let escape = |letter: char| match letter {
            '\n' | '\t' => letter.into(),
            _ => letter.escape_default().collect(),
        };
        let mut out = io::stdout().lock();
        out.write_all(text::escaped(piece, escape).as_bytes())?;
        out.flush()
    }

    pub fn finish(&self, reply: &Reply) -> io::Result<()> {
        let last_line = if reply.text.ends_with('\n') { "" } else { "\n" };
        Report { text: last_line.into(), json: self.json(reply) }.print(self.as_json)?;
        match reply.stop {
            Stop::End => {}
            Stop::MaxTokens => note(format_args!("the reply stops at --max-tokens {}", reply.tokens)),
            Stop::Context => note(format_args!("the reply stops here, since the context of {} is full", self.context)),
        }
        let rate =
            |pace: &Pace| pace.tokens_per_second().map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"));
        let peak =
            |device: &Device| format!("{}: peak memory {}", device.name(), text::size(device.memory().peak_bytes));
        let count = |tokens: usize| format!("{tokens} token{}", if tokens == 1 { "" } else { "s" });
        let reading = count(reply.reading.tokens) + &rate(&reply.reading);
        let writing = count(reply.tokens) + &rate(&reply.writing);
        let peaks = text::list(self.devices.iter().map(peak));
        let _ = writeln!(io::stderr(), "read {reading}, wrote {writing}; {peaks}");
        Ok(())
    }

    fn json(&self, reply: &Reply) -> serde_json::Value {
        let device = |device: &Device| json!({"name": device.name(), "peak_bytes": device.memory().peak_bytes});
        json!({
            "text": reply.text,
            "stop": match reply.stop {
                Stop::End => "end",
                Stop::MaxTokens => "max_tokens",
                Stop::Context => "context",
            },
            "prompt_tokens": reply.reused + reply.reading.tokens,
            "reused_tokens": reply.reused,
            "generated_tokens": reply.tokens,
            "prompt_tokens_per_second": reply.reading.tokens_per_second(),
            "tokens_per_second": reply.writing.tokens_per_second(),
            "context": self.context,
            "devices": self.devices.iter().map(device).collect::<Vec<_>>(),
        })
    }
}
