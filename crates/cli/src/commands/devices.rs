//! `tenstow devices`: lists the devices, and says why a back end has none.

use serde_json::json;
use tenstow::{Device, DeviceInfo};
use tenstow_core::text;

use crate::report::{Report, table};

pub fn run() -> Report {
    let (mut devices, mut unavailable) = (Vec::new(), Vec::new());
    for found in Device::list() {
        match found {
            Ok(device) => devices.push(device),
            Err(reason) => unavailable.push(reason.to_string()),
        }
    }
    let header = ["device", "cores", "memory", "largest allocation", "hardware"].map(String::from);
    let row = |device: &DeviceInfo| {
        let [total, largest] = [device.total_bytes, device.largest_allocation_bytes].map(text::size);
        [device.name.clone(), device.compute_units.to_string(), total, largest, device.description.clone()]
    };
    let entry = |device: &DeviceInfo| {
        json!({
            "name": device.name,
            "description": device.description,
            "compute_units": device.compute_units,
            "total_bytes": device.total_bytes,
            "largest_allocation_bytes": device.largest_allocation_bytes,
        })
    };
    let mut text = table("<>>><", [header].into_iter().chain(devices.iter().map(row)));
    text.extend(unavailable.iter().map(|reason| format!("{reason}\n")));
    Report { text, json: json!({"devices": devices.iter().map(entry).collect::<Vec<_>>(), "unavailable": unavailable}) }
}
