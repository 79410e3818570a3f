//! The `tenstow` command, as a function, so that the Python package can hold it too.
//!
//! | Module | Job |
//! |---|---|
//! | `arguments` | The grammar of the command line |
//! | `commands` | One module for each command. Each returns a `Report`, but for `generate`, which prints as it goes |
//! | `model_folder` | Finds the model in a folder, and reads the files beside it |
//! | `inputs` | Gathers a model's inputs from files and flags, checks them, and reads them into place |
//! | `files` | The formats of tensor files |
//! | `report` | A command's result, as text and as JSON |
//! | `progress` | The `tracing` subscriber for progress bars |
//! | `out_of_memory` | The global allocator, which turns an exhausted heap into a message |
//!
//! A new command is a variant in `arguments`, a module in `commands`, and an arm of `execute` here.
//!
//! This crate's library is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod arguments;
mod commands;
mod files;
mod inputs;
pub mod model_folder;
mod out_of_memory;
mod progress;
mod report;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use clap::Parser;
use tenstow_core::text;

use crate::arguments::{Cli, Command};
use crate::report::Failure;

/// Runs the command line `arguments`, whose first is the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    out_of_memory::blame("the command cannot go on", || {
        let arguments: Vec<_> = arguments.into_iter().collect();
        Cli::try_parse_from(&arguments).map_or_else(|usage| show_usage(usage, &arguments), |cli| run(&cli))
    })
}

/// Prints clap's message, and returns its exit status. The arguments that it quotes are escaped, since a shell may have
/// taken them from the names of files.
fn show_usage(usage: clap::Error, arguments: &[OsString]) -> u8 {
    let printable = arguments.iter().map(|argument| text::printable(&argument.to_string_lossy()));
    let _ = Cli::try_parse_from(printable).as_ref().err().unwrap_or(&usage).print();
    usage.exit_code() as u8
}

fn run(cli: &Cli) -> u8 {
    if !tenstow::log_from_environment() && io::stderr().is_terminal() {
        progress::start();
    }
    let failure = match execute(cli) {
        Ok(()) => return 0,
        // The reader has seen enough, as `head` does.
        Err(Failure::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => return 0,
        Err(Failure::Output(cause)) => format!("cannot write the report: {cause}"),
        Err(Failure::Work(error)) => error.to_string(),
    };
    let _ = writeln!(io::stderr(), "error: {failure}");
    1
}

fn execute(cli: &Cli) -> Result<(), Failure> {
    let report = match &cli.command {
        Command::Devices => commands::devices::run(),
        Command::Inspect(arguments) => commands::inspect::run(arguments)?,
        Command::Run(arguments) => commands::run::run(arguments)?,
        Command::Bench(arguments) => commands::bench::run(arguments)?,
        Command::Plan(arguments) => commands::plan::run(arguments)?,
        Command::Compile(arguments) => commands::compile::run(arguments)?,
        #[cfg(feature = "generate")]
        Command::Generate(arguments) => return commands::generate::run(arguments, cli.json),
        Command::Completions { shell } => commands::completions::run(*shell),
    };
    Ok(report.print(cli.json)?)
}
