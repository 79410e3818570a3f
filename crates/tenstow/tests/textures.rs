//! Textures as places, and as the inputs and outputs of models, on OpenCL.

#![allow(unsafe_code)]

mod common;

use tenstow::TextureScope::{Nhwc, Pixels, Weight};
use tenstow::{DType, Device, ErrorKind, Input, Model, Output, Place, Result, Session, SharedTensor, f16};

use crate::common::gpus::open;
use crate::common::images::{lanes, paint, peek_image};
use crate::common::{FLOAT, INT64, Onnx};

fn textured() -> Device {
    Device::builder("opencl").textures(true).open().unwrap()
}

fn waves<'a>(place: impl Into<Place<'a>>, shape: &[usize]) -> Result<SharedTensor> {
    let mut tensor = SharedTensor::new(DType::F32, shape);
    tensor.write_only(place)?.fill_with(|index| (index as f32).sin()).map(|()| tensor)
}

#[track_caller]
fn assert_close(got: &SharedTensor, want: &SharedTensor, case: &str) {
    let [a, b] = [got, want].map(|tensor| tensor.to_vec::<f32>().unwrap());
    let is_close = got.shape() == want.shape() && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close, "{case}: {a:?} is not {b:?}");
}

#[test]
fn any_number_of_channels_lies_as_documented_with_zeros_in_the_spare_lanes() -> Result<()> {
    let (cpu, gpu) = (Device::cpu(), open("opencl"));
    for (scope, count) in [Nhwc, Pixels, Weight].into_iter().flat_map(|scope| (1..10).map(move |count| (scope, count)))
    {
        let (shape, place, texels) = ([count, count, 2, 3], gpu.texture_in(scope), usize::div_ceil(count, 4));
        let values: Vec<f32> = (1..=6 * count * count).map(|value| value as f32).collect();
        let mut tensor = SharedTensor::from_slice(&cpu, &values, &shape)?;
        // SAFETY: the closure only reads, and has finished when it returns.
        let (extent, elements, lanes) = unsafe {
            tensor.read_write(place)?.with_raw(|raw| (raw.extent, peek_image(raw, scope, &shape), lanes(raw)))
        }?;
        let wanted = match scope {
            Nhwc => [3 * texels, 2 * count],
            Pixels => [texels, 6 * count],
            _ => [6 * count, texels],
        };
        assert_eq!((extent, &elements), (Some(wanted), &values));
        assert_eq!(lanes.iter().filter(|&&lane| lane != 0.0).count(), values.len());
        assert_eq!(tensor.read(&cpu)?.as_slice::<f32>()?, values);

        let halves: Vec<f16> = values.iter().map(|&value| f16::from_f32(value / 7.0)).collect();
        assert_eq!(SharedTensor::from_slice(place, &halves, &shape)?.to_vec::<f16>()?, halves);
    }
    let empty = SharedTensor::from_slice::<f32>(gpu.texture(), &[], &[0, 3, 2, 2])?;
    assert!(empty.read(&cpu)?.as_bytes()?.is_empty());
    Ok(())
}

#[test]
fn what_cannot_be_a_texture_is_refused_by_its_cause_and_keeps_its_data() -> Result<()> {
    let (cpu, gpu) = (Device::cpu(), Device::builder("opencl").texture_limit(16).open()?);
    let cases: [(Place<'_>, &[usize], _, _); 5] = [
        (cpu.texture(), &[1, 1, 1, 1], ErrorKind::Unsupported, "cpu has no images"),
        (gpu.texture(), &[1, 5, 2, 9], ErrorKind::TooLarge, "image of 18 x 2 texels"),
        (gpu.texture_in(Pixels), &[1, 1, 3, 6], ErrorKind::TooLarge, "have up to 16 x 16"),
        (gpu.texture(), &[3, 2, 2], ErrorKind::InvalidInput, "holds [N, C, H, W]"),
        (gpu.texture_in(Weight), &[2], ErrorKind::InvalidInput, "holds [M, C, KH, KW]"),
    ];
    for (place, shape, kind, cause) in cases {
        let mut tensor = waves(&cpu, shape)?;
        for error in [tensor.prefetch(place).unwrap_err(), tensor.write_only(place).map(drop).unwrap_err()] {
            assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
        }
        assert!(tensor.is_current(&cpu) && !tensor.is_current(place));
    }
    let integers = SharedTensor::from_slice(gpu.texture(), &[1i32], &[1, 1, 1, 1]).unwrap_err();
    assert!(integers.to_string().contains("float32 or float16, but the tensor is int32"));
    assert!(waves(gpu.texture(), &[1, 1, 1, 1])?.read(gpu.texture())?.as_bytes().is_err());
    Ok(())
}

/// A model of `x [N, channels, H, W]`, whose nodes may use `same`, `wider`, `each`, `halves` and `gains`.
fn model(channels: i64, nodes: &str) -> Vec<u8> {
    let model = Onnx::default().input("x", FLOAT, &[-1, channels, -1, -1]);
    let model = model.weight("same", &[channels, channels, 3, 3]).weight("wider", &[7, channels, 3, 3]);
    let model = model.weight("each", &[channels, 1, 3, 3]).weight("halves", &[channels, (channels / 2).max(1), 3, 3]);
    model.weight("gains", &[channels, 1, 1]).nodes(&nodes.replace(';', "\n")).finish(&["y"])
}

/// Runs from and to the given places, and returns the result with the number of launches.
fn run(session: &mut Session, shape: &[usize], from: Place<'_>, to: Place<'_>) -> Result<(SharedTensor, usize)> {
    let (x, mut y) = (waves(from, shape)?, SharedTensor::new(DType::F32, &[]));
    session.enqueue_to(&[("x", Input::from(&x))], &mut [("y", Output::at(to, &mut y))])?;
    assert!(y.is_current(to));
    Ok((y, session.usage()[0].launches))
}

#[test]
fn windows_at_the_edges_of_a_model_use_the_callers_textures_with_no_copy() -> Result<()> {
    let cases = [
        "y = Conv x wider pads=1,1,1,1",
        "a = Conv x wider; b = Relu a; y = MaxPool b kernel_shape=2,2",
        "a = Conv x same pads=1,1,1,1; y = Add a x",
        "a = Mul x gains; b = Conv a same pads=1,1,1,1; c = Sin b; y = Mul c b",
        "a = Conv x same pads=1,1,1,1; b = Conv a same pads=1,1,1,1; y = Add b a",
        "y = AveragePool x kernel_shape=2,2",
        "y = Sin x",
    ];
    let (cpu, gpu, folder) = (Device::cpu(), textured(), tempfile::tempdir().unwrap());
    for (nodes, channels) in cases.into_iter().flat_map(|case| [1, 3, 8].map(|channels| (case, channels))) {
        let (shape, saved) = ([2, channels as usize, 5, 6], folder.path().join("model.stow"));
        let mut reference = Model::from_bytes(model(channels, nodes), &cpu)?.session()?;
        let (want, _) = run(&mut reference, &shape, (&cpu).into(), (&cpu).into())?;
        let compiled = Model::from_bytes(model(channels, nodes), &gpu)?;
        compiled.save(&saved)?;
        let launches =
            compiled.bytecode().lines().filter(|line| line.contains("launch") && !line.contains("launch copy")).count();
        for (model, [from, to]) in [(compiled, [Nhwc, Pixels]), (Model::load(&saved, &gpu)?, [Pixels, Nhwc])] {
            let (got, count) = run(&mut model.session()?, &shape, gpu.texture_in(from), gpu.texture_in(to))?;
            assert_eq!((count, got.is_current(&gpu)), (launches, false), "{nodes} on {channels} channels");
            assert_close(&got, &want, nodes);
        }
    }
    Ok(())
}

#[test]
fn any_other_model_converts_on_the_device() -> Result<()> {
    let cases = [
        "y = Identity x",
        "y = Softmax x axis=1",
        "y = Transpose x perm=0,1,3,2",
        "y = Transpose x perm=0,2,3,1",
        "a = Transpose x perm=0,3,1,2; y = MaxPool a kernel_shape=1,2",
        "a = Transpose x perm=0,1,3,2; y = Add a x",
        "y = Conv x halves group=2",
        "a = Conv x each group=6 pads=1,1,1,1; y = Concat a x axis=1",
        "a = Conv x same pads=1,1,1,1; b = GlobalAveragePool x; y = Mul a b",
        "a = Conv x same pads=1,1,1,1; b = Softmax a axis=1; y = Add a b",
        "a = MatMul x x; y = Conv a same",
        "a = NonZero x; b = Cast a to=1; c = ReduceMax b keepdims=0; y = Add x c",
    ];
    let cpu = Device::cpu();
    for gpu in [textured(), open("opencl")] {
        for nodes in cases {
            let [mut reference, mut session] =
                [&cpu, &gpu].map(|device| Model::from_bytes(model(6, nodes), device)?.session());
            let (want, _) = run(reference.as_mut().unwrap(), &[2, 6, 6, 6], (&cpu).into(), (&cpu).into())?;
            // One session meets each pair of places, and then the first again.
            let (texture, buffer, weight) = (gpu.texture(), Place::from(&gpu), gpu.texture_in(Weight));
            for (from, to) in
                [(texture, texture), (texture, buffer), (buffer, texture), (weight, weight), (texture, texture)]
            {
                let (got, _) = run(session.as_mut().unwrap(), &[2, 6, 6, 6], from, to)?;
                assert_close(&got, &want, nodes);
            }
        }
    }
    Ok(())
}

#[test]
fn two_models_chain_in_a_texture_whose_spare_lanes_hold_anything() -> Result<()> {
    let (cpu, gpu, shape) = (Device::cpu(), textured(), [1, 3, 6, 5]);
    let mut x = SharedTensor::new(DType::F32, &shape);
    let mut guard = x.write_only(gpu.texture())?;
    // SAFETY: the closure queues a write of the whole image.
    unsafe {
        guard.with_raw(|raw| paint(raw, [5, 6], [1.0, 2.0, 3.0, f32::NAN]))?;
        guard.assume_init();
    }
    let chain = |device: &Device, place: Place<'_>| {
        let mut first = Model::from_bytes(model(3, "y = Conv x wider"), device)?.session()?;
        let mut second = Model::from_bytes(model(7, "y = Conv x each group=7"), device)?.session()?;
        let (mut between, before) = (SharedTensor::new(DType::F32, &[]), gpu.traffic());
        first.enqueue_to(&[("x", Input::from(&x))], &mut [("y", Output::at(place, &mut between))])?;
        let y = second.enqueue(&[("x", Input::from(&between))])?.take("y").unwrap();
        Ok::<_, tenstow::Error>((y, first.usage()[0].launches + second.usage()[0].launches, gpu.traffic() == before))
    };
    let (got, launches, moves_nothing) = chain(&gpu, gpu.texture())?;
    // The third launch puts the last result in its buffer's order.
    assert!(launches == 3 && moves_nothing && !x.is_current(&gpu));
    assert_close(&got, &chain(&cpu, (&cpu).into())?.0, "the chain");
    Ok(())
}

#[test]
fn an_output_that_cannot_be_a_texture_is_refused_by_name() -> Result<()> {
    let gpu = Device::builder("opencl").texture_limit(8).open()?;
    let flat = Onnx::default().input("x", FLOAT, &[-1; 4]).nodes("y = Flatten x").finish(&["y"]);
    let whole = Onnx::default().input("x", FLOAT, &[-1; 4]).nodes(&format!("y = Cast x to={INT64}")).finish(&["y"]);
    for (bytes, cause) in [(flat, "[N, C, H, W]"), (whole, "int64"), (model(1, "y = Sin x"), "9 x 2 texels")] {
        let mut session = Model::from_bytes(bytes, &gpu)?.session()?;
        let error = run(&mut session, &[1, 1, 2, 9], (&gpu).into(), gpu.texture()).unwrap_err().to_string();
        assert!(error.contains("'y'") && error.contains(cause), "{error}");
        run(&mut session, &[1, 1, 2, 9], (&gpu).into(), (&gpu).into())?;
    }
    Ok(())
}
