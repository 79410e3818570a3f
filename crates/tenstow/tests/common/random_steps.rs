//! The property of coherence: after any steps, a tensor holds what a plain model says, where it says, for the least
//! traffic.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use tenstow::{DType, Device, ErrorKind, Input, Model, Output, Place, Session, SharedTensor, TextureScope, ops};

use super::coherence::Machine;
use super::gpus::{has_unified_memory, peek, poke};
use super::images::{paint, peek_image, texel_of};
use super::{FLOAT, Onnx};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Own,
    Pinned,
    Texture(TextureScope),
}

/// Each place's device, where 0 is the CPU, and its kind. A set of places has a bit for each.
const PLACES: [(usize, Kind); 9] = [
    (0, Kind::Own),
    (1, Kind::Own),
    (2, Kind::Own),
    (0, Kind::Pinned),
    (1, Kind::Pinned),
    (1, Kind::Texture(TextureScope::Nhwc)),
    (1, Kind::Texture(TextureScope::Pixels)),
    (1, Kind::Texture(TextureScope::Weight)),
    (2, Kind::Texture(TextureScope::Nhwc)),
];
const HOST: u16 = 0b0_0001_1001;
/// The GPUs' buffers.
const BUFFERS: u16 = 0b0_0000_0110;
const TEXTURES: u16 = 0b1_1110_0000;
/// The textures that a run reads and writes with no buffer in the tensor.
const ACTIVATIONS: u16 = 0b1_0110_0000;

/// The places in the memory of a GPU.
fn on_gpu(device: usize) -> u16 {
    (0..PLACES.len()).filter(|&index| PLACES[index].0 == device).fold(0, |set, index| set | 1 << index) & !HOST
}

fn place(machine: &Machine, index: usize) -> (&Device, Place<'_>) {
    let device = &machine.devices[PLACES[index].0];
    match PLACES[index].1 {
        Kind::Own => (device, device.into()),
        Kind::Pinned => (device, device.pinned()),
        Kind::Texture(scope) => (device, device.texture_in(scope)),
    }
}

/// What a tensor should hold, and where.
#[derive(Clone)]
struct Expected {
    shape: [usize; 4],
    values: Vec<f32>,
    current: u16,
    /// The buffers of which one is mapped for the CPU, if any is.
    mapped: u16,
}

impl Expected {
    fn without_data(shape: [usize; 4]) -> Self {
        Self { shape, values: vec![0.0; shape.iter().product()], current: 0, mapped: 0 }
    }

    /// The copies that would serve a read at `place`.
    fn serving(&self, place: usize) -> u16 {
        match self.current & 1 << place {
            0 if place == 0 => self.current & HOST,
            current => current,
        }
    }

    /// Adds the least traffic that brings a copy of the data to `place`.
    fn send(&self, place: usize, traffic: &mut [usize; 3]) {
        let (from_host, to_host) = (self.current & HOST != 0, HOST >> place & 1 == 1);
        if to_host || self.current & on_gpu(PLACES[place].0) == 0 {
            for (total, needed) in traffic.iter_mut().zip([!to_host, !from_host, from_host && to_host]) {
                *total += usize::from(needed) * 4 * self.values.len();
            }
        }
    }

    /// Makes `place` readable, and says whether there is any data.
    fn fetch(&mut self, place: usize, traffic: &mut [usize; 3]) -> bool {
        if place == 0 && self.serving(0) == 0 && self.mapped == 0 && has_unified_memory() {
            self.mapped = self.current & BUFFERS;
        }
        place == 0 && self.mapped != 0 || self.fetch_copy(place, traffic)
    }

    /// Makes `place` current with memory that can be written, and says whether there is any data.
    fn fetch_copy(&mut self, place: usize, traffic: &mut [usize; 3]) -> bool {
        if self.current != 0 && self.serving(place) == 0 {
            self.send(place, traffic);
            self.current |= 1 << place;
        }
        self.current != 0
    }

    /// The negated data, as `device` computes it for `target`.
    fn negated(&mut self, device: usize, target: usize, traffic: &mut [usize; 3]) -> Self {
        if self.current & on_gpu(device) & ACTIVATIONS == 0 {
            self.fetch(device, traffic);
        }
        let written_directly = if device == 0 { HOST } else { on_gpu(device) & ACTIVATIONS };
        let current = 1 << if written_directly >> target & 1 == 1 { target } else { device };
        let values = self.values.iter().map(|value| -value).collect();
        let mut result = Self { shape: self.shape, values, current, mapped: 0 };
        result.fetch(target, traffic);
        result
    }

    /// Keeps current only the copy that has served a change at `place`. Any host copy may have served the CPU.
    fn keep_serving(&mut self, index: usize, is_current: impl Fn(usize) -> bool) {
        let kept = (0..PLACES.len()).rev().find(|&other| self.serving(index) >> other & 1 == 1 && is_current(other));
        (self.current, self.mapped) = (1 << kept.expect("a serving copy stays current"), 0);
    }
}

/// Two tensors, with what is expected of them and of the machine.
struct Trial<'a> {
    machine: &'a Machine,
    /// A session on each device, which negates its input.
    sessions: &'a mut [Session; 3],
    shapes: [[usize; 4]; 2],
    tensors: [SharedTensor; 2],
    models: [Expected; 2],
    traffic: [usize; 3],
}

impl Trial<'_> {
    fn step(&mut self, action: u8, which: usize, index: usize, number: u8) -> Result<(), TestCaseError> {
        let Self { machine, sessions, shapes, tensors, models, traffic } = self;
        let ([tensor, other], [model, other_model]) =
            (tensors.get_disjoint_mut([which, 1 - which])?, models.get_disjoint_mut([which, 1 - which])?);
        let ((device, at), value, worker) = (place(machine, index), f32::from(number), usize::from(number % 3));
        let is_current = |tensor: &SharedTensor, index| tensor.is_current(place(machine, index).1);
        let scope = if let Kind::Texture(scope) = PLACES[index].1 { Some(scope) } else { None };
        match action {
            0..=2 => {
                // SAFETY: the closure only reads, and has finished when it returns.
                let read = tensor.read(at).and_then(|guard| unsafe {
                    guard.with_raw(|raw| match scope {
                        Some(scope) => peek_image(raw, scope, &model.shape),
                        None => peek(device, raw).into_iter().map(f32::from_bits).collect(),
                    })
                });
                let wanted = model.fetch(index, traffic).then(|| model.values.clone()).ok_or(ErrorKind::Uninitialized);
                prop_assert_eq!(read.map_err(|error| error.kind()), wanted);
            }
            3 | 4 => prop_assert_eq!(tensor.prefetch(at).is_ok(), model.fetch(index, traffic)),
            5 | 6 if model.fetch_copy(index, traffic) => {
                // SAFETY: the closure queues one write within the tensor.
                unsafe {
                    tensor.read_write(at)?.with_raw(|raw| match scope {
                        Some(_) => paint(raw, [1, 1], [value; 4]),
                        None => poke(device, raw, value.to_bits()),
                    })
                }?;
                let is_written = |at| scope.map_or(at == 0, |scope| texel_of(scope, &model.shape, at)[..2] == [0, 0]);
                model.values.iter_mut().enumerate().filter(|(at, _)| is_written(*at)).for_each(|(_, old)| *old = value);
                model.keep_serving(index, |index| is_current(tensor, index));
            }
            5 | 6 => prop_assert!(tensor.read_write(at).is_err()),
            7 | 8 => {
                let (guard, element) = (tensor.write_only(at)?, |at: usize| value + (number % 3) as f32 * at as f32);
                (model.values, model.current) = ((0..model.values.len()).map(element).collect(), 1 << index);
                match number % 3 {
                    0 => guard.fill(value)?,
                    1 => guard.copy_from_slice(&model.values)?,
                    _ => guard.fill_with(element)?,
                }
                let is_copied = number % 3 == 1 || number % 3 == 2 && !has_unified_memory();
                traffic[0] += if HOST >> index & 1 == 0 && is_copied { 4 * model.values.len() } else { 0 };
                model.mapped = 0;
            }
            // The CPU keeps the data that it has read in a buffer.
            9 if model.mapped >> index & 1 == 1 => {
                tensor.drop_device(at)?;
                model.mapped &= !(1 << index);
                if model.mapped == 0 || machine.traffic() != *traffic {
                    model.send(0, traffic);
                    (model.current, model.mapped) = (model.current | 1, 0);
                }
                model.current &= !(1 << index);
            }
            9 => {
                model.mapped &= if index == 0 { 0 } else { u16::MAX };
                let is_only_copy = model.current == 1 << index;
                prop_assert_eq!(tensor.drop_device(at).is_err(), is_only_copy);
                model.current &= if is_only_copy { u16::MAX } else { !(1 << index) };
            }
            10 => {
                let before = model.shape;
                model.shape.swap(0, usize::from(number % 4));
                tensor.reshape(&model.shape)?;
                if model.shape != before && model.current != 0 && model.current & !TEXTURES == 0 {
                    let heir = (1..3).find(|&gpu| model.current & on_gpu(gpu) != 0 && is_current(tensor, gpu));
                    model.current = 1 << heir.expect("the data moves to a buffer beside a texture");
                }
                model.current &= if model.shape == before { u16::MAX } else { !TEXTURES };
            }
            11 => {
                (model.current, model.mapped) = (0, 0);
                match number % 4 {
                    0 => tensor.invalidate(),
                    1 => _ = tensor.write_only(at)?,
                    2 => *tensor = SharedTensor::new(DType::F32, &model.shape),
                    _ => {
                        *model = Expected::without_data(shapes[index % 2]);
                        tensor.resize(&model.shape);
                    }
                }
            }
            12 => {
                prop_assert!(tensor.write_only(at)?.fill(0.0f64).is_err());
                model.mapped = 0;
            }
            _ if model.current == 0 => prop_assert!(ops::neg(device, &*tensor).is_err() && tensor.copy_to(at).is_err()),
            13 => {
                *tensor = ops::neg(&machine.devices[worker], &*tensor)?;
                *model = model.negated(worker, worker, traffic);
            }
            14 => {
                ops::blas::scal(&machine.devices[worker], -1.0, tensor)?;
                model.fetch_copy(worker, traffic);
                model.values.iter_mut().for_each(|value| *value = -*value);
                model.keep_serving(worker, |index| is_current(tensor, index));
            }
            15 | 16 => {
                sessions[worker].enqueue_to(&[("x", Input::from(&*tensor))], &mut [("y", Output::at(at, other))])?;
                *other_model = model.negated(worker, index, traffic);
            }
            17 => {
                *other = tensor.copy_to(at)?;
                model.send(index, traffic);
                *other_model = Expected { current: 1 << index, mapped: 0, ..model.clone() };
            }
            _ => {
                prop_assert_eq!(&tensor.to_vec::<f32>()?, &model.values);
                traffic[1] += if model.current & HOST == 0 { 4 * model.values.len() } else { 0 };
            }
        }
        prop_assert_eq!(machine.traffic(), *traffic);
        for (tensor, model) in [(tensor, model), (other, other_model)] {
            prop_assert_eq!(tensor.shape(), model.shape);
            let is_served = |index| model.serving(index) != 0 || index == 0 && model.mapped != 0;
            prop_assert!((0..PLACES.len()).all(|index| is_current(tensor, index) == is_served(index)));
        }
        Ok(())
    }
}

/// `TENSTOW_TEST_SMALL` makes the trials few and small enough for a simulated device.
pub fn match_a_plain_model(machine: &Machine) {
    let is_small = std::env::var_os("TENSTOW_TEST_SMALL").is_some();
    // One size shares its page with others where a device allows that, and one has its own.
    let (shapes, cases) =
        if is_small { ([[1, 3, 2, 1], [2, 5, 3, 2]], 25) } else { ([[1, 3, 2, 1], [2, 5, 30, 31]], 150) };
    let has_images = SharedTensor::new(DType::F32, &shapes[0]).write_only(machine.devices[1].texture()).is_ok();
    assert_eq!(has_images, machine.devices[1].name().starts_with("opencl"));
    let places = if has_images { PLACES.len() } else { TEXTURES.trailing_zeros() as usize };

    let negation = Onnx::default().input("x", FLOAT, &[-1; 4]).nodes("y = Neg x").finish(&["y"]);
    let session = |device| Model::from_bytes(negation.clone(), device).unwrap().session().unwrap();
    let sessions = std::cell::RefCell::new(machine.devices.each_ref().map(session));
    let steps = prop::collection::vec((0..19u8, 0..2usize, 0..places, any::<u8>()), 1..60);
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&steps, |steps| {
        let (tensors, models) =
            (shapes.map(|shape| SharedTensor::new(DType::F32, &shape)), shapes.map(Expected::without_data));
        let mut trial = Trial {
            machine,
            sessions: &mut sessions.borrow_mut(),
            shapes,
            tensors,
            models,
            traffic: machine.traffic(),
        };
        steps.into_iter().try_for_each(|(action, which, index, number)| trial.step(action, which, index, number))?;
        (0..2).try_for_each(|which| trial.step(18, which, 0, 0))
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    drop(sessions);
    assert!((0..places).all(|index| place(machine, index).1.pool().stats().in_use_bytes == 0));
}
