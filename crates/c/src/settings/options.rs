//! `OrtSessionOptions`, and the device that they open.

use std::collections::BTreeMap;
use std::ffi::c_char;

use ort_sys::ExecutionMode;
use tenstow::{Device, MemoryLimit, Precision};

use super::environment::{Environment, thread_count};
use crate::abi::{Buffer, Object, Out};
use crate::pairs::Pairs;
use crate::status::{Result, Status, require};

const PREFIX: &str = "tenstow.";
const LIMIT: &str = "tenstow.memory_limit";
const DEVICE: &str = "tenstow.device";
const PRECISION: &str = "tenstow.precision";
const CACHE_FOLDER: &str = "tenstow.cache_folder";

/// The device that an execution provider stands for.
#[derive(Clone)]
pub struct Provider {
    pub device: String,
    pub limit: Option<MemoryLimit>,
    pub tf32: bool,
}

#[derive(Clone, Default)]
pub struct Options {
    entries: BTreeMap<String, String>,
    /// The first that was appended, which is the one that is used.
    pub provider: Option<Provider>,
    threads: Option<usize>,
    shares_threads: bool,
    /// The sizes that the session reports for named axes.
    pub fixed_axes: BTreeMap<String, i64>,
    // These two are only read back.
    is_parallel: bool,
    lacks_memory_pattern: bool,
}

impl Object for Options {
    type Handle = ort_sys::OrtSessionOptions;
}

impl Options {
    /// Opens the device, or joins the one that other sessions have if that serves as well.
    pub fn open_device(&self, environment: &Environment, shares_weights: bool) -> Result<Device> {
        let (entry, provider) = (|key| self.entries.get(key), self.provider.as_ref());
        let name = entry(DEVICE).or(provider.map(|provider| &provider.device)).map_or("cpu", String::as_str);
        let mut builder = Device::builder(name).tf32(provider.is_some_and(|provider| provider.tf32));
        let threads = if self.shares_threads { environment.threading.threads } else { self.threads };
        if let Some(count) = threads {
            builder = builder.threads(count);
        }
        if let Some(precision) = entry(PRECISION) {
            builder = builder.precision(precision.parse()?);
        }
        if let Some(folder) = entry(CACHE_FOLDER) {
            builder = builder.cache_folder(folder);
        }
        let own_limit = entry(LIMIT).map(|limit| limit.parse()).transpose()?;
        if let Some(limit) = own_limit.or(provider.and_then(|provider| provider.limit)) {
            return Ok(builder.limit(limit).open()?);
        }
        Ok(match MemoryLimit::from_environment()? {
            Some(limit) => builder.limit(limit).open_shared()?,
            // Sessions on one GPU share it, so that the results of one reach the next with no copy.
            None if name != "cpu" || self.shares_threads || shares_weights => builder.open_shared()?,
            None => builder.open()?,
        })
    }

    /// Keeps an entry. Tenstow's own are checked here, so that a slip cannot leave a session without its limit.
    pub fn add_entry(&mut self, key: &str, value: &str) -> Result {
        let checked = match key {
            LIMIT => value.parse::<MemoryLimit>().map(drop),
            PRECISION => value.parse::<Precision>().map(drop),
            DEVICE | CACHE_FOLDER => {
                require!(!value.is_empty(), "{key} is empty");
                Ok(())
            }
            _ => {
                require!(!key.is_empty(), "the key is empty");
                require!(
                    !key.to_ascii_lowercase().starts_with(PREFIX),
                    "there is no entry '{key}'; Tenstow has {LIMIT}, {DEVICE}, {PRECISION} and {CACHE_FOLDER}"
                );
                Ok(())
            }
        };
        checked.map_err(|error| Status::from(error).within(key))?;
        self.entries.insert(key.into(), value.into());
        Ok(())
    }

    pub fn has_entry(&self, key: &str) -> Result<bool> {
        Ok(self.entries.contains_key(key))
    }

    /// Copies a value with its NUL, unless `text` is null. `size` is the room in `text`, and then the room that is needed.
    pub fn get_entry(&self, key: &str, text: Buffer<c_char>, size: Out<usize>) -> Result {
        let value = self.entries.get(key).ok_or_else(|| Status::invalid(format_args!("there is no entry '{key}'")))?;
        let (needed, room) = (value.len() + 1, (!text.is_null()).then(|| size.get()));
        size.set(needed);
        let Some(room) = room else { return Ok(()) };
        require!(needed <= room, "the entry '{key}' takes {needed} bytes, but the buffer has {room}");
        text.bytes().write(needed, "bytes", value.bytes().chain([0]))
    }

    pub fn entries(&self) -> Result<Pairs> {
        Ok(Pairs::of(self.entries.iter().map(|(key, value)| (&key[..], &value[..]))))
    }

    pub fn set_threads(&mut self, count: i32) -> Result {
        self.threads = thread_count(count);
        Ok(())
    }

    pub fn share_threads(&mut self) -> Result {
        self.shares_threads = true;
        Ok(())
    }

    pub fn fix_axis(&mut self, name: &str, size: i64) -> Result {
        require!(!name.is_empty(), "the name of the axis is empty");
        require!(size >= 0, "axis '{name}' cannot have size {size}");
        self.fixed_axes.insert(name.into(), size);
        Ok(())
    }

    pub fn set_mode(&mut self, mode: ExecutionMode) -> Result {
        self.is_parallel = mode == ExecutionMode::ORT_PARALLEL;
        Ok(())
    }

    pub fn mode(&self) -> Result<ExecutionMode> {
        Ok(if self.is_parallel { ExecutionMode::ORT_PARALLEL } else { ExecutionMode::ORT_SEQUENTIAL })
    }

    pub fn set_memory_pattern<const WANTED: bool>(&mut self) -> Result {
        self.lacks_memory_pattern = !WANTED;
        Ok(())
    }

    pub fn has_memory_pattern(&self) -> Result<bool> {
        Ok(!self.lacks_memory_pattern)
    }
}
