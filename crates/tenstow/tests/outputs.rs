//! Results that go where the caller wants them, and the traps of host tensors, on the CPU and on OpenCL.

mod common;

use tenstow::{DType, Device, ErrorKind, Input, Model, Output, Result, Session, SharedTensor};

use crate::common::gpus::open;
use crate::common::{FLOAT, Onnx};

/// Takes `x [n]`, and returns the first few of three outputs. `found`, whose size depends on data, makes the program
/// one of several regions.
fn session(device: &Device, outputs: &[&str]) -> Result<Session> {
    let nodes = ["negated = Neg x", "is_positive = Greater x zero", "found = NonZero is_positive"];
    let nodes = &nodes[..outputs.len()].join("\n");
    Model::from_bytes(
        Onnx::default().input("x", FLOAT, &[-1]).number("zero", 0.0).nodes(nodes).finish(outputs),
        device,
    )?
    .session()
}

const X: [f32; 3] = [1.0, -2.0, 3.0];

#[test]
fn outputs_reach_slices_tensors_and_places() -> Result<()> {
    let (other, inputs) = (open("opencl:1"), [("x", Input::from_slice(&X, &[3]))]);
    for device in [Device::cpu(), open("opencl")] {
        for names in [&["negated", "is_positive"][..], &["negated", "is_positive", "found"]] {
            let mut session = session(&device, names)?;
            for run in [Session::run_to, Session::enqueue_to] {
                let (mut negated, mut flags, mut found) = ([0f32; 3], [false; 3], [0i64; 2]);
                let mut slices = [
                    ("is_positive", Output::from_slice(&mut flags, &[3])),
                    ("negated", Output::from_slice(&mut negated, &[3])),
                    ("found", Output::from_slice(&mut found, &[1, 2])),
                ];
                run(&mut session, &inputs, &mut slices[..names.len()])?;
                assert!(
                    negated == [-1.0, 2.0, -3.0]
                        && flags == [true, false, true]
                        && (names.len() == 2 || found == [0, 2])
                );

                for place in [device.pinned(), (&other).into(), other.pinned(), (&Device::cpu()).into()] {
                    let mut tensor = SharedTensor::new(DType::U8, &[]);
                    run(&mut session, &inputs, &mut [("negated", Output::at(place, &mut tensor))])?;
                    assert!(tensor.is_current(place) && tensor.shape() == [3] && tensor.to_vec::<f32>()? == negated);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_cpu_writes_the_callers_memory_itself() -> Result<()> {
    let (cpu, values) = (Device::cpu(), vec![2f32; 1 << 20]);
    let (mut session, inputs) = (session(&cpu, &["negated"])?, [("x", Input::from_slice(&values, &[1 << 20]))]);
    let mut slice = vec![0f32; 1 << 20];
    session.run_to(&inputs, &mut [("negated", Output::from_slice(&mut slice, &[1 << 20]))])?;
    assert!(slice.iter().all(|&value| value == -2.0) && cpu.memory().peak_bytes < 1 << 20);

    let (gpu, mut tensor) = (open("opencl"), SharedTensor::new(DType::F32, &[1 << 20]));
    tensor.write_only(gpu.pinned())?.fill(0f32)?;
    let address = tensor.read(&cpu)?.as_bytes()?.as_ptr();
    session.run_to(&inputs, &mut [("negated", Output::at(gpu.pinned(), &mut tensor))])?;
    assert!(tensor.read(&cpu)?.as_bytes()?.as_ptr() == address && tensor.to_vec::<f32>()? == slice);
    assert!(cpu.memory().peak_bytes < 1 << 20 && gpu.traffic().host_copied_bytes == 0);
    Ok(())
}

#[test]
fn a_wrong_output_is_refused_by_name() -> Result<()> {
    let (mut session, inputs) = (session(&Device::cpu(), &["negated"])?, [("x", Input::from_slice(&X, &[3]))]);
    let mut refusal = |outputs: &mut [(&str, Output<'_>)], cause: &str| {
        let error = session.run_to(&inputs, outputs).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    };
    let mut kept = SharedTensor::from_slice(&Device::cpu(), &[7], &[1])?;
    refusal(&mut [("y", Output::from(&mut kept))], "no output 'y'; it returns 'negated'");
    refusal(
        &mut [("negated", Output::from(&mut kept)), ("negated", Output::from_slice(&mut [0f32; 3], &[3]))],
        "twice",
    );
    refusal(
        &mut [("negated", Output::from_slice(&mut [0i32; 3], &[3]))],
        "'negated' is float32, but its memory is int32",
    );
    refusal(&mut [("negated", Output::from_slice(&mut [0f32; 2], &[3]))], "needs 3 elements, but its memory has 2");
    refusal(&mut [("negated", Output::from_slice(&mut [0f32; 2], &[2]))], "has shape [3], but its memory has [2]");
    let mut bytes = [0u8; 16];
    let start = bytes.as_ptr().align_offset(4);
    assert!(Output::from_bytes(DType::F32, &mut bytes[start + 1..][..12], &[3]).is_err());
    refusal(&mut [("negated", Output::from_bytes(DType::I32, &mut bytes[start..][..12], &[3])?)], "is int32");
    assert!(session.run_to(&[], &mut [("negated", Output::from(&mut kept))]).is_err() && kept.to_vec::<i32>()? == [7]);

    let mut outputs = session.run(&inputs)?;
    assert!(outputs.take("y").is_none() && outputs.take("negated").unwrap().to_vec::<f32>()? == [-1.0, 2.0, -3.0]);
    assert_eq!(outputs["negated"].to_vec::<f32>().unwrap_err().kind(), ErrorKind::Uninitialized);
    Ok(())
}

#[test]
fn a_cpu_that_is_opened_for_each_use_copies_nothing_and_never_runs_out_of_places() -> Result<()> {
    let (first, gpu) = (Device::cpu(), open("opencl"));
    let mut x = SharedTensor::from_slice(&first, &[0], &[1])?;
    let address = x.read(&first)?.as_bytes()?.as_ptr();
    for round in 0..40 {
        let cpu = Device::cpu();
        x.read_write(&Device::cpu())?.as_mut_slice::<i32>()?[0] += 1;
        assert!(x.is_current(&cpu) && x.read(&cpu)?.as_slice::<i32>()? == [round + 1]);
        assert!(x.read(&cpu)?.as_bytes()?.as_ptr() == address && cpu.memory().peak_bytes == 0);
    }
    for round in 0..40 {
        x.write_only(&gpu)?.fill(round)?;
        assert_eq!(x.read(&Device::cpu())?.as_slice::<i32>()?, [round]);
    }
    (0..40).try_for_each(|round| x.write_only(&Device::cpu())?.fill(round))?;
    assert_eq!(x.to_vec::<i32>()?, [39]);
    Ok(())
}

#[test]
fn data_that_was_read_on_another_cpu_moves_there_when_its_last_copy_is_dropped() -> Result<()> {
    let (first, second) = (Device::cpu(), Device::cpu());
    let mut x = SharedTensor::from_slice(&first, &[5], &[1])?;
    assert!(x.drop_device(&first).is_err());
    x.prefetch(&second)?;
    x.drop_device(&first)?;
    assert_eq!([&first, &second].map(|cpu| cpu.pool().stats().in_use_bytes), [0, 4]);
    assert!(x.drop_device(&second).is_err() && x.to_vec::<i32>()? == [5]);

    let gpu = open("opencl");
    x.prefetch(&gpu).and(x.prefetch(&first))?;
    x.drop_device(&second).and(x.drop_device(&gpu))?;
    assert!(x.to_vec::<i32>()? == [5] && first.pool().stats().in_use_bytes == 4);
    Ok(())
}

#[test]
fn a_refused_write_loses_no_data() -> Result<()> {
    let (cpu, gpu) = (Device::cpu(), open("opencl"));
    for place in [(&cpu).into(), (&gpu).into(), gpu.pinned(), gpu.texture()] {
        let mut x = SharedTensor::from_slice(place, &X, &[1, 3, 1, 1])?;
        let refusals = [
            x.write_only(place)?.fill(0.0),
            x.write_only(place)?.copy_from_slice(&[1, 2, 3]),
            x.write_only(place)?.copy_from_slice(&[1f32; 4]),
            x.write_only(place)?.copy_from_bytes(&[0; 11]),
            x.write_only(place)?.fill_with(|index| index as u8),
            x.write_only(place)?.fill_from([1f32; 2]),
            x.write_only(place)?.fill_from(std::iter::repeat(1f32)),
        ];
        assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().kind() == ErrorKind::InvalidInput));
        assert!(x.is_current(place) && x.to_vec::<f32>()? == X);

        // A length that shows only at the end spoils the one copy, and never leaves half of a write to be read.
        for count in [2, 4] {
            let mut x = SharedTensor::from_slice(cpu.pinned(), &X, &[1, 3, 1, 1])?;
            let values = (0..9).filter(|&index| index < count).map(|_| 9f32);
            assert!(x.write_only(place)?.fill_from(values.clone()).is_err());
            assert_eq!(x.to_vec::<f32>()?, X);
            assert!(x.write_only(cpu.pinned())?.fill_from(values).is_err() && !x.is_current(cpu.pinned()));
        }
    }
    Ok(())
}

#[test]
fn an_iterator_fills_a_device_piece_by_piece() -> Result<()> {
    const COUNT: u32 = 600_001;
    let mut x = SharedTensor::new(DType::U32, &[COUNT as usize]);
    x.write_only(&open("opencl"))?.fill_from((0..).take_while(|&value| value < COUNT))?;
    assert!(x.to_vec::<u32>()?.into_iter().eq(0..COUNT));
    Ok(())
}
