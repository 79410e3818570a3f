//! `tenstow completions`: prints a shell's completion script.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::arguments::Cli;
use crate::report::Report;

pub fn run(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tenstow", &mut script);
    let text = String::from_utf8_lossy(&script).into_owned();
    Report { json: json!({"script": text}), text }
}
