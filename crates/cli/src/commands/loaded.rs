//! What `run` and `bench` share: a session with its inputs, after a first run.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tenstow::{Device, Input, Model, Outputs, Result, Session, SharedTensor, Traffic, Usage};
use tenstow_core::text;

use super::data_sizes;
use crate::arguments::Target;
use crate::files::Array;
use crate::inputs;

pub struct Loaded {
    devices: Vec<Device>,
    pub host: Device,
    pub model: Model,
    session: Session,
    inputs: Vec<(String, SharedTensor)>,
    pub outputs: Outputs,
    load_time: Duration,
    first_run_time: Duration,
    /// Each device's traffic before the last run.
    traffic_before: Vec<Traffic>,
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

fn timed<T>(action: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    action().map(|result| (result, start.elapsed()))
}

impl Loaded {
    pub fn run_once(target: &Target, open: impl FnOnce(&Model) -> Result<Vec<Array>>) -> Result<Self> {
        let devices = target.open_devices()?;
        let host = devices.iter().find(|device| device.name() == "cpu").expect("there is always a host").clone();
        let (model, compile_time) = timed(|| target.load(&devices))?;
        let arrays = open(&model)?;
        if devices[0].memory().limit_bytes.is_some() {
            for (device, planned) in devices.iter().zip(&inputs::plan(&model, &arrays, &[], None)?.devices) {
                if let Some(limit) = device.memory().limit_bytes.filter(|&limit| limit < planned.minimum_limit_bytes) {
                    return Err(planned.__refusal(limit));
                }
            }
        }
        let inputs = inputs::read(&model, arrays, &host)?;
        let (session, weights_time) = timed(|| model.session())?;
        let (outputs, first_run_time, traffic_before) = Default::default();
        let mut loaded = Self {
            devices,
            host,
            model,
            session,
            inputs,
            outputs,
            load_time: compile_time + weights_time,
            first_run_time,
            traffic_before,
        };
        loaded.first_run_time = tracing::info_span!("first_run").in_scope(|| loaded.run(Session::run_into))?.1;
        Ok(loaded)
    }

    /// Calls `run` and times it. The time starts with the inputs only on the host, and ends once the outputs are there.
    pub fn run<T>(
        &mut self,
        run: impl FnOnce(&mut Session, &[(&str, Input<'_>)], &mut Outputs) -> Result<T>,
    ) -> Result<(T, Duration)> {
        self.inputs.iter_mut().try_for_each(|(_, tensor)| tensor.read_write(&self.host).map(drop))?;
        self.traffic_before = self.devices.iter().map(Device::traffic).collect();
        let inputs: Vec<_> = self.inputs.iter().map(|(name, tensor)| (&name[..], tensor.into())).collect();
        timed(|| {
            let result = run(&mut self.session, &inputs, &mut self.outputs)?;
            self.outputs.iter().try_for_each(|(_, tensor)| tensor.read(&self.host).map(drop)).map(|()| result)
        })
    }

    pub fn json(&self) -> Value {
        let entry = |((device, before), usage): ((&Device, &Traffic), Usage)| {
            json!({
                "name": device.name(),
                "peak_bytes": device.memory().peak_bytes,
                "texture_bytes": usage.texture_bytes,
                "uploaded_bytes": device.traffic().uploaded_bytes - before.uploaded_bytes,
                "downloaded_bytes": device.traffic().downloaded_bytes - before.downloaded_bytes,
                "launches": usage.launches,
            })
        };
        let devices: Vec<_> =
            self.devices.iter().zip(&self.traffic_before).zip(self.session.usage()).map(entry).collect();
        json!({
            "load_ms": milliseconds(self.load_time),
            "first_run_ms": milliseconds(self.first_run_time),
            "devices": devices,
            "data_sizes": self.session.data_sizes().iter().map(data_sizes::entry_with_value).collect::<Vec<_>>(),
        })
    }

    pub fn summary(&self) -> String {
        let (load, run) = (milliseconds(self.load_time), milliseconds(self.first_run_time));
        let peaks = self
            .devices
            .iter()
            .map(|device| format!("{}: peak memory {}", device.name(), text::size(device.memory().peak_bytes)));
        format!("{}, loaded in {load:.2} ms, first run in {run:.2} ms\n", text::list(peaks))
    }
}
