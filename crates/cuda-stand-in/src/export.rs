//! What the exported functions share.

use crate::machine::{Machine, machine};

pub type Status = Result<(), u32>;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_READY: u32 = 600;
pub const UNKNOWN: u32 = 999;
/// Marks a status that a correct program can get too.
pub const REFUSED: u32 = 1 << 31;

/// Exports functions that return a status.
macro_rules! export {
    ($($name:ident($machine:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::export::answer(stringify!($name), |$machine| {
                $body;
                Ok(())
            })
        }
    )*};
}
pub(crate) use export;

/// Runs a call, unless it is due to fail. Any status but those that a correct program can get counts as a fault.
pub fn answer(name: &str, call: impl FnOnce(&mut Machine) -> Status) -> u32 {
    let machine = &mut *machine();
    // Calls that release or change the context never fail on request: nothing could be done about it.
    let may_fail = !["Free", "Destroy", "Unload", "Release", "Ctx", "EndCapture", "ErrorName"]
        .iter()
        .any(|part| name.contains(part));
    machine.calls_until_failure = machine.calls_until_failure.wrapping_sub(may_fail.into());
    let fails = may_fail && machine.calls_until_failure == usize::MAX;
    // A wait fails by reporting the failure of work that is over.
    let status = if fails && !name.contains("Synchronize") { 0 } else { call(machine).err().unwrap_or(0) };
    if std::mem::take(&mut machine.has_computed) {
        crate::audit::note("wait", "");
    }
    if ![0, OUT_OF_MEMORY, NOT_READY].contains(&status) && status & REFUSED == 0 {
        machine.fault(&format!("{name} failed with {status}"));
    }
    if fails { UNKNOWN } else { status & !REFUSED }
}

pub fn require(condition: bool, status: u32) -> Status {
    if condition { Ok(()) } else { Err(status) }
}
