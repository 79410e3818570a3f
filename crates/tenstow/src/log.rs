//! Prints the library's spans, with their times, if `TENSTOW_LOG` asks for that.

use std::io::{self, Write};

use tenstow_core::PROGRESS;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

/// Prints [the spans](crate#tracing) to standard error from now on if `TENSTOW_LOG` is `info`, `debug` or `trace`, and returns
/// whether it is. A `tracing` subscriber that the process has already is left in place.
pub fn log_from_environment() -> bool {
    let Some(wanted) = std::env::var_os("TENSTOW_LOG").filter(|level| !level.is_empty()) else { return false };
    let Ok(level) = wanted.to_string_lossy().parse::<LevelFilter>() else {
        let _ = writeln!(io::stderr(), "note: TENSTOW_LOG should be info, debug or trace, but is {wanted:?}");
        return false;
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    // Colours would otherwise come on whenever another crate of the build enables that feature.
    let lines = lines.with_ansi(false);
    let filter = Targets::new().with_default(level).with_target(PROGRESS, LevelFilter::OFF);
    let _ = tracing_subscriber::registry().with(lines.with_span_events(FmtSpan::CLOSE)).with(filter).try_init();
    true
}
