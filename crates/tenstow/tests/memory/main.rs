//! Memory limits, and memory that comes back.

#[path = "../common/mod.rs"]
mod common;

mod callers;
mod contention;
mod exact_sizes;
mod gates;
mod leases;

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use common::{FLOAT, INT64, Onnx};
use tenstow::{Device, ErrorKind, Input, Model, Outputs, Result, Session, SharedTensor};

const MIB: usize = 1 << 20;

/// Some tests look at the whole process's memory, so only one test runs at a time.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
}

fn cpu(limit: usize) -> Device {
    Device::builder("cpu").threads(2).memory_limit(limit).open().unwrap()
}

/// A CPU without worker threads, as a [`gates::Job`] needs.
fn serial_cpu(limit: usize) -> Device {
    Device::builder("cpu").threads(1).memory_limit(limit).open().unwrap()
}

fn floats(tensor: &SharedTensor) -> Vec<f32> {
    tensor.read(&Device::cpu()).unwrap().as_slice().unwrap().to_vec()
}

/// A model whose arena is `n * n` floats for an input of `n`, and whose output is 10. It reads those floats twice, so
/// tiles cannot help.
fn outer_product(device: &Device) -> Model {
    let nodes = "
        column = Transpose x
        square = Mul x column
        top = ReduceMax square
        held = Min square top
        sums = ReduceMax held axes=0
        ten = ReduceMax sums
        y = Mul ten w";
    Model::from_bytes(
        Onnx::default().input("x", FLOAT, &[1, -1]).weight("w", &[10]).nodes(nodes).finish(&["y"]),
        device,
    )
    .unwrap()
}

fn run_square(session: &mut Session, bytes: usize) -> Result<SharedTensor> {
    let x: Vec<f32> = (0..(bytes / 4).isqrt()).map(|index| (index % 7) as f32).collect();
    Ok(session.run(&[("x", Input::from_slice(&x, &[1, x.len()]))])?.into_tensors().remove(0))
}

/// An embedding of 5 MB that is also the output projection, and 3 MB of layers between.
fn language_model() -> Vec<u8> {
    let weights = Onnx::default().input("ids", INT64, &[-1]).weight("table", &[5000, 256]).weight("bias", &[2500]);
    let nodes = "
        rows = Gather table ids
        wide = MatMul rows up
        shifted = Add wide bias
        active = Tanh shifted
        narrow = MatMul active down
        summed = Add narrow rows
        transposed = Transpose table
        y = MatMul summed transposed";
    weights.weight("up", &[256, 2500]).weight("down", &[2500, 256]).nodes(nodes).finish(&["y"])
}

fn logits(session: &mut Session, ids: &[i64]) -> Result<Vec<f32>> {
    Ok(floats(&session.run(&[("ids", Input::from_slice(ids, &[ids.len()]))])?[0]))
}

fn assert_close(got: &[f32], want: &[f32]) {
    let scale = want.iter().fold(0.0f32, |most, value| most.max(value.abs()));
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 1e-5 * scale));
}

#[test]
fn many_shapes_stay_within_the_plan_of_the_largest() {
    let _alone = alone();
    let cnn =
        Onnx::default().input("x", FLOAT, &[1, 3, -1, -1]).weight("w", &[16, 3, 3, 3]).weight("v", &[4, 16, 3, 3]);
    let cnn = cnn.nodes("a = Conv x w \n b = Relu a \n y = Conv b v").finish(&["y"]);
    let softmax = Onnx::default().input("x", FLOAT, &[1, 3, -1, -1]).nodes("a = Softmax x \n y = Softmax a axis=2");
    let images: Vec<_> = (0..2000).map(|index| [1, 3, 5 + index * 7 % 40, 5 + index / 40]).collect();
    let rising: Vec<_> = (1..=2048).map(|length| [1, 3, 8, length]).collect();
    for (bytes, shapes, largest) in [(cnn, images, [1, 3, 44, 54]), (softmax.finish(&["y"]), rising, [1, 3, 8, 2048])] {
        let device = Device::cpu();
        let model = Model::from_bytes(bytes, &device).unwrap();
        let (mut session, zeros, mut before) = (model.session().unwrap(), vec![0.0f32; 1 << 16], 0);
        for (index, shape) in shapes.iter().enumerate() {
            session.run(&[("x", Input::from_slice(&zeros[..shape.iter().product()], shape))]).unwrap();
            before = if index == 500 { resident_bytes() } else { before };
        }
        assert!(device.memory().peak_bytes <= model.plan(&[("x", &largest)]).unwrap().devices[0].peak_bytes);
        assert!(resident_bytes() < before + MIB, "a cache grows without bound");
        let calls = device.pool().stats().driver_calls;
        assert!(largest[3] < 2048 || calls < 300, "{calls} allocations for rising lengths");
    }
}

#[test]
fn memory_comes_back_after_a_large_run_on_trim_and_on_drop() {
    let (_alone, device) = (alone(), Device::cpu());
    let (model, start) = (outer_product(&device), resident_bytes());
    let mut session = model.session().unwrap();
    let small = floats(&run_square(&mut session, MIB).unwrap());
    run_square(&mut session, 512 * MIB).unwrap();
    assert!(resident_bytes() > start + 500 * MIB);
    (0..10).for_each(|_| drop(run_square(&mut session, MIB).unwrap()));
    assert!(device.memory().reserved_bytes < 2 * MIB && resident_bytes() < start + 8 * MIB);

    let trims: [&dyn Fn(&mut Session); 2] = [&|session| session.trim().unwrap(), &|_| device.trim()];
    for trim in trims {
        run_square(&mut session, 32 * MIB).unwrap();
        trim(&mut session);
        assert!(device.memory().reserved_bytes < 1024 && resident_bytes() < start + 8 * MIB);
        assert_eq!(floats(&run_square(&mut session, MIB).unwrap()), small);
    }

    let kept = run_square(&mut session, 256 * MIB).unwrap();
    drop((session, model));
    assert!(device.memory().reserved_bytes < MIB && resident_bytes() < start + 8 * MIB);
    assert_eq!(floats(&kept), small);
}

#[test]
fn a_convolution_runs_under_a_limit_that_its_patches_would_break() {
    let _alone = alone();
    let model = Onnx::default().input("x", FLOAT, &[1, 32, 128, 128]).weight("w", &[32, 32, 3, 3]);
    let bytes = model.nodes("a = Conv x w pads=1,1,1,1 \n y = GlobalAveragePool a").finish(&["y"]);
    let run = |limit| {
        let (x, model) = (vec![0.5f32; 32 << 14], Model::from_bytes(bytes.clone(), &cpu(limit)).unwrap());
        floats(&model.session().unwrap().run(&[("x", Input::from_slice(&x, &[1, 32, 128, 128]))]).unwrap()[0])
    };
    assert_close(&run(5 * MIB), &run(usize::MAX));
}

#[test]
fn a_reservation_fails_early_and_then_holds() {
    let (_alone, device) = (alone(), cpu(100 * MIB));
    let model = outer_product(&device);
    let [mut first, mut second] = [(); 2].map(|()| model.session().unwrap());
    first.reserve(&[("x", &[1, 4000])]).unwrap();
    let refusal = second.reserve(&[("x", &[1, 4000])]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OverLimit);
    assert!(
        refusal.to_string().contains("'x' [1, 4000]") && refusal.to_string().contains("for its arena"),
        "{refusal}"
    );

    (0..10).for_each(|_| drop(run_square(&mut first, MIB).unwrap()));
    device.trim();
    assert_eq!(run_square(&mut second, 60 * MIB).unwrap_err().kind(), ErrorKind::OverLimit);
    run_square(&mut first, 60 * MIB).unwrap();
    first.trim().unwrap();
    second.reserve(&[("x", &[1, 4000])]).unwrap();
}

#[test]
fn sessions_and_tied_weights_share_one_copy() {
    let (_alone, device) = (alone(), Device::cpu());
    let model = Model::from_bytes(language_model(), &device).unwrap();
    let mut sessions = [(); 8].map(|()| model.session().unwrap());
    sessions.iter_mut().for_each(|session| drop(logits(session, &[1, 2]).unwrap()));
    assert!(device.memory().peak_bytes < 4 * (5000 + 2 * 2500) * 256 + MIB);
}

#[test]
fn every_limit_from_the_least_up_gives_the_same_result_and_is_planned_exactly() {
    let (_alone, bytes, ids) = (alone(), language_model(), [7, -1, 4999, 0, 7]);
    for name in ["cpu", "opencl"] {
        let open = |limit| Device::builder(name).threads(2).memory_limit(limit).open().unwrap();
        let model = Model::from_bytes(bytes.clone(), &open(usize::MAX)).unwrap();
        let expected = logits(&mut model.session().unwrap(), &ids).unwrap();
        let plan = model.plan(&[("ids", &[5])]).unwrap().devices.remove(0);
        assert!(plan.minimum_limit_bytes < 3 * MIB);

        let least = plan.minimum_limit_bytes;
        for limit in [least - 1, least, 5 * MIB, 8 * MIB, plan.peak_bytes - 1, plan.peak_bytes] {
            let device = open(limit);
            let (model, host) = (Model::from_bytes(bytes.clone(), &device).unwrap(), device.host());
            let ids = SharedTensor::from_slice(&host, &ids, &[5]).unwrap();
            let (mut session, mut outputs) = (model.session().unwrap(), Outputs::default());
            let outcome = session.run_into(&[("ids", (&ids).into())], &mut outputs);
            if limit < least {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OverLimit);
                assert_eq!(session.usage()[0].launches, 0);
                continue;
            }
            assert_close(&floats(&outputs[0]), &expected);
            let planned = model.plan(&[("ids", &[5])]).unwrap().devices.remove(0);
            assert_eq!(
                (device.memory().peak_bytes, planned.minimum_limit_bytes),
                (planned.peak_bytes, least),
                "{limit}"
            );
            assert_eq!(planned.streamed_bytes == 0, limit == plan.peak_bytes);
            drop((ids, outputs));
            let refusal = logits(&mut session, &[0, 1, 5000, 2, 3]).unwrap_err().to_string();
            assert!(refusal.contains("input 'ids'") && refusal.contains("index 5000 is out of range"), "{refusal}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_while_it_is_streamed_is_an_error() {
    let (_alone, bytes, file) = (alone(), language_model(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, &bytes).unwrap();
    let mut session = Model::load(&file, &cpu(4 * MIB)).unwrap().session().unwrap();
    let expected = logits(&mut session, &[3]).unwrap();
    file.as_file().set_len(6 << 20).unwrap();
    let error = logits(&mut session, &[3]).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cut short"), "{error}");
    std::fs::write(&file, &bytes).unwrap();
    assert_eq!(logits(&mut session, &[3]).unwrap(), expected);
}

#[test]
fn a_loop_that_never_ends_can_be_cancelled() {
    let body = Onnx::default().input("i", INT64, &[]).input("going", 9, &[]).input("h", FLOAT, &[1]);
    let body = body.nodes("next = Sin h").graph(&["going", "next"]);
    let model = Onnx::default().input("trips", INT64, &[]).input("x", FLOAT, &[1]).nodes("y = Loop trips _ x");
    let (_alone, device) = (alone(), cpu(MIB));
    let mut session =
        Model::from_bytes(model.subgraph("body", body).finish(&["y"]), &device).unwrap().session().unwrap();
    let handle = session.cancel_handle();
    let mut run = |trips: i64| {
        session.run(&[("trips", Input::from_slice(&[trips], &[])), ("x", Input::from_slice(&[1.0f32], &[1]))])
    };
    let error = std::thread::scope(|scope| {
        let running = scope.spawn(|| run(i64::MAX));
        while !running.is_finished() {
            std::thread::sleep(Duration::from_millis(20));
            handle.cancel();
        }
        running.join().unwrap().unwrap_err()
    });
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_close(&floats(&run(2).unwrap()[0]), &[1.0f32.sin().sin()]);
}

#[test]
#[ignore = "scripts/test fetches the model, and names it in TENSTOW_TEST_MINILM"]
fn three_hundred_requests_to_minilm_never_pass_the_plan_of_the_largest() {
    let device = Device::cpu();
    let model = Model::load(std::env::var_os("TENSTOW_TEST_MINILM").unwrap(), &device).unwrap();
    let (names, ones) = (["input_ids", "attention_mask", "token_type_ids"], [1i64; 8 * 512]);
    let (mut session, mut random) = (model.session().unwrap(), 1u64);
    for _ in 0..300 {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let shape = [1 + (random >> 61) as usize, 8 + (random >> 32) as usize % 505];
        session.run(&names.map(|name| (name, Input::from_slice(&ones[..shape[0] * shape[1]], &shape)))).unwrap();
    }
    let largest = model.plan(&names.map(|name| (name, &[8, 512][..]))).unwrap().devices.remove(0);
    assert!(device.memory().peak_bytes <= largest.peak_bytes);
    assert!(resident_bytes() <= largest.peak_bytes + 24 * MIB);
}

/// One layer of attention with two heads, over keys and values `[batch, 2, past, 8]` that it returns with its own.
fn decoder() -> Vec<u8> {
    let inputs = Onnx::default().input("ids", INT64, &[-1, -1]).input("old_keys", FLOAT, &[-1, 2, -1, 8]);
    let weights = inputs.input("old_values", FLOAT, &[-1, 2, -1, 8]).weight("table", &[50, 16]).weight("w", &[16, 16]);
    let nodes = "
        rows = Gather table ids
        projected = MatMul rows w
        split = Reshape projected heads
        new_keys = Transpose split perm=0,2,1,3
        new_values = Sin new_keys
        keys = Concat old_keys new_keys axis=2
        values = Concat old_values new_values axis=2
        turned = Transpose keys perm=0,1,3,2
        scores = MatMul new_keys turned
        shares = Softmax scores
        y = MatMul shares values";
    weights.ints("heads", &[0, 0, 2, 8]).nodes(nodes).finish(&["y", "keys", "values"])
}

#[test]
fn a_kept_cache_gives_the_same_results_and_is_never_copied() {
    let _alone = alone();
    for device in [Device::cpu(), Device::builder("opencl").open().unwrap()] {
        let model = Model::from_bytes(decoder(), &device).unwrap();
        let [mut plain, mut keeping] = [(); 2].map(|()| model.session().unwrap());
        keeping.keep_cache(3, 9).unwrap();
        let empty = || SharedTensor::from_slice(&device, &[0.0f32; 0], &[3, 2, 0, 8]).unwrap();
        let (mut past, mut last) = (vec![empty(), empty()], Vec::new());
        let step = |session: &mut Session, ids: &[i64], past: &[SharedTensor]| {
            let shape = [3, ids.len() / 3];
            let mut inputs = vec![("ids", Input::from_slice(ids, &shape))];
            inputs.extend(["old_keys", "old_values"].into_iter().zip(past.iter().map(Input::from)));
            session.run(&inputs).map(Outputs::into_tensors)
        };
        for ids in [&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12][..], &[13, 14, 15], &[16, 17, 18, 19, 20, 21], &[7, 8, 9]]
        {
            assert_eq!(step(&mut keeping, &[1, 2, 50], &[]).unwrap_err().kind(), ErrorKind::InvalidInput);
            let (outputs, had_past) = (step(&mut keeping, ids, &[]).unwrap(), past[0].shape()[2] > 0);
            past = step(&mut plain, ids, &past).unwrap();
            last = floats(&past.remove(0));
            assert_close(&floats(&outputs[0]), &last);
            assert_eq!((outputs[1].shape(), keeping.cache_len()), (past[0].shape(), past[0].shape()[2]));
            assert_eq!(outputs[1].read(&device).err().unwrap().kind(), ErrorKind::Uninitialized);
            assert_eq!(keeping.usage()[0].launches + 2 * usize::from(had_past), plain.usage()[0].launches);
        }
        let refusal = step(&mut keeping, &[0; 6], &[]).unwrap_err().to_string();
        assert!(refusal.contains("would hold 10 positions, but has room for 9"), "{refusal}");
        assert!(step(&mut keeping, &[0; 3], &past).unwrap_err().to_string().contains("'old_keys' must be left out"));
        keeping.truncate_cache(7);
        assert_close(&floats(&step(&mut keeping, &[7, 8, 9], &[]).unwrap()[0]), &last);
    }
    let refusal = outer_product(&Device::cpu()).session().unwrap().keep_cache(1, 8).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
}
