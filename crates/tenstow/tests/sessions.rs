//! Models and sessions, as a program sees them.

mod common;

use tenstow::{DType, Device, ErrorKind, Input, Model, Outputs, Result, Session, SharedTensor};

use crate::common::{FLOAT, Onnx};

fn model_on(device: &Device) -> Model {
    Model::from_bytes(common::every_primitive(), device).unwrap()
}

fn inputs(device: &Device, batch: usize, length: usize) -> Result<[SharedTensor; 2]> {
    let ids: Vec<i64> = (0..batch * length).map(|index| index as i64 * 7 % 50).collect();
    let image: Vec<f32> = (0..batch * 3 * (length + 1) * 5).map(|index| (index as f32).sin()).collect();
    Ok([
        SharedTensor::from_slice(device, &ids, &[batch, length])?,
        SharedTensor::from_slice(device, &image, &[batch, 3, length + 1, 5])?,
    ])
}

fn run(session: &mut Session, [ids, image]: &[SharedTensor; 2]) -> Result<Outputs> {
    session.run(&[("ids", ids.into()), ("image", image.into())])
}

fn contents(outputs: &Outputs, device: &Device) -> Vec<(Vec<usize>, Vec<u8>)> {
    outputs
        .iter()
        .map(|(_, tensor)| (tensor.shape().into(), tensor.read(device).unwrap().as_bytes().unwrap().into()))
        .collect()
}

#[test]
fn one_session_takes_any_sequence_of_shapes_and_leaves_earlier_outputs_alone() {
    let cpu = Device::cpu();
    let model = model_on(&cpu);
    let mut session = model.session().unwrap();
    let shapes = [(1, 32), (1, 1), (1, 1), (0, 9), (3, 130)]
        .into_iter()
        .chain((2..14).map(|length| (2, length)))
        .chain([(1, 32)]);
    let runs: Vec<_> = shapes.map(|(batch, length)| inputs(&cpu, batch, length).unwrap()).collect();
    let kept: Vec<_> = runs.iter().map(|inputs| run(&mut session, inputs).unwrap()).collect();
    drop(session);
    for (inputs, outputs) in runs.iter().zip(&kept) {
        let fresh = run(&mut model.session().unwrap(), inputs).unwrap();
        assert_eq!(contents(outputs, &cpu), contents(&fresh, &cpu));
        assert_eq!(outputs["text"].shape(), [inputs[0].shape(), &[24]].concat());
    }
}

#[test]
fn the_plan_is_the_peak_and_the_least_limit() {
    for (batch, length, threads) in [(1, 1, 1), (0, 4, 2), (2, 37, 2), (5, 300, 3)] {
        let peak_under = |limit: usize| {
            let cpu = Device::builder("cpu").threads(threads).memory_limit(limit).open()?;
            let inputs = inputs(&cpu, batch, length)?;
            run(&mut model_on(&cpu).session()?, &inputs).map(|_| cpu.memory().peak_bytes)
        };
        let cpu = Device::builder("cpu").threads(threads).open().unwrap();
        let plan = model_on(&cpu).plan(&[("ids", &[batch, length]), ("image", &[batch, 3, length + 1, 5])]).unwrap();
        assert_eq!(cpu.memory().peak_bytes, 0, "planning allocated");
        let planned = &plan.devices[0];
        assert_eq!(peak_under(usize::MAX).unwrap(), planned.peak_bytes);
        assert!(peak_under(planned.minimum_limit_bytes).is_ok());
        assert_eq!(peak_under(planned.minimum_limit_bytes - 1).unwrap_err().kind(), ErrorKind::OverLimit);
    }
}

#[test]
fn sessions_share_the_weights_and_everything_comes_back() {
    let cpu = Device::builder("cpu").threads(2).open().unwrap();
    let model = model_on(&cpu);
    let first = model.session().unwrap();
    let one_session = cpu.memory().reserved_bytes;
    let mut sessions: Vec<_> = (0..4).map(|_| model.session().unwrap()).chain([first]).collect();
    assert_eq!(cpu.memory().reserved_bytes, one_session);

    let inputs = inputs(&cpu, 2, 90).unwrap();
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = sessions
            .iter_mut()
            .map(|session| scope.spawn(|| contents(&run(session, &inputs).unwrap(), &cpu)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(results.iter().all(|result| *result == results[0]));
    drop((sessions, model, inputs));
    cpu.trim();
    assert_eq!((cpu.pool().stats().in_use_bytes, cpu.memory().reserved_bytes), (0, 0));
}

#[test]
fn bad_inputs_are_named_and_the_session_goes_on() {
    let cpu = Device::cpu();
    let mut session = model_on(&cpu).session().unwrap();
    let good = inputs(&cpu, 1, 2).unwrap();
    let expected = contents(&run(&mut session, &good).unwrap(), &cpu);
    let (ids, image, empty) =
        (("ids", Input::from(&good[0])), ("image", Input::from(&good[1])), SharedTensor::new(DType::I64, &[1, 2]));
    let cases: [(&[(&str, Input<'_>)], &str); 10] = [
        (&[("idz", ids.1), image], "the model has no input 'idz'; it takes 'ids', 'image'"),
        (&[ids], "input 'image' (float32 [?, 3, ?, ?]) is missing"),
        (&[ids, ids, image], "input 'ids' was given twice"),
        (&[("ids", image.1), image], "input 'ids' must be int64, but it is float32"),
        (
            &[("ids", Input::from_slice(&[1i64, 2], &[2])), image],
            "input 'ids' must have rank 2, as in [?, ?], but has rank 1: [2]",
        ),
        (
            &[ids, ("image", Input::from_slice(&[0f32; 16], &[1, 4, 2, 2]))],
            "must have shape [?, 3, ?, ?], but has [1, 4, 2, 2]",
        ),
        (
            &[("ids", Input::from_slice(&[1i64], &[1, 2])), image],
            "input 'ids' of shape [1, 2] needs 2 elements, but has 1",
        ),
        (&[("ids", (&empty).into()), image], "input 'ids': the tensor holds no data"),
        (
            &[ids, ("image", Input::from_slice(&[0f32; 0], &[1, 3, 0, 1]))],
            "cannot run on 'ids' [1, 2], 'image' [1, 3, 0, 1]: Conv",
        ),
        (
            &[("ids", Input::from_slice(&[1i64, 50], &[1, 2])), image],
            "input 'ids': Gather node for 'rows': index 50 is out of range",
        ),
    ];
    let mut outputs = Outputs::default();
    for (inputs, message) in cases {
        let error = session.run_into(inputs, &mut outputs).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert!(outputs[0].read(&cpu).is_err() || contents(&outputs, &cpu) == expected, "a failed run left garbage");
        session.run_into(&[ids, image], &mut outputs).unwrap();
        assert_eq!(contents(&outputs, &cpu), expected);
    }
}

#[test]
fn an_output_feeds_the_next_run_even_on_another_device() {
    let (first, second) = (Device::cpu(), Device::cpu());
    let doubling = Onnx::default().input("x", FLOAT, &[-1]).nodes("y = Add x x").finish(&["y", "x"]);
    let mut x = SharedTensor::from_slice(&first, &[1.0f32, -2.0], &[2]).unwrap();
    for device in [&first, &second, &first] {
        let mut session = Model::from_bytes(doubling.clone(), device).unwrap().session().unwrap();
        x = session.run(&[("x", (&x).into())]).unwrap().into_tensors().swap_remove(0);
    }
    assert_eq!(x.read(&second).unwrap().as_slice::<f32>().unwrap(), [8.0, -16.0]);
}

#[test]
fn no_damage_to_a_model_causes_a_panic() {
    let (cpu, whole) = (Device::builder("cpu").memory_limit(64 << 20).open().unwrap(), common::every_primitive());
    let inputs = inputs(&cpu, 1, 3).unwrap();
    let attempt = |bytes: &[u8]| run(&mut Model::from_bytes(bytes, &cpu)?.session()?, &inputs);
    for length in (0..whole.len()).step_by(37) {
        assert_eq!(attempt(&whole[..length]).unwrap_err().kind(), ErrorKind::InvalidModel);
    }
    // The nodes come first and the declarations last; the weights between them can take any value.
    for position in (0..900).chain(whole.len() - 200..whole.len()) {
        for change in [1, 0x7E] {
            let mut damaged = whole.clone();
            damaged[position] ^= change;
            assert!(attempt(&damaged).err().is_none_or(|error| !error.to_string().is_empty()));
        }
    }
}

#[test]
fn a_cache_may_be_a_matrix_that_grows_along_either_axis() {
    for axis in [0, 1] {
        let inputs = common::Onnx::default().input("past", 1, &[-1, -1]).input("x", 1, &[-1, -1]);
        let nodes = format!("present = Concat past x axis={axis}\n y = ReduceSum present");
        let model = Model::from_bytes(inputs.nodes(&nodes).finish(&["y", "present"]), &Device::cpu()).unwrap();
        let mut session = model.session().unwrap();
        session.keep_cache(1, 4).unwrap();
        for total in [2.0f32, 4.0] {
            let outputs = session.run(&[("x", Input::from_slice(&[2.0f32], &[1, 1]))]).unwrap();
            assert_eq!(outputs["y"].to_vec::<f32>().unwrap(), [total]);
        }
    }
}
