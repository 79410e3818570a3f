//! Whole models on OpenCL, against the same models on the CPU.

mod common;

use tenstow::{Device, DeviceBuilder, Input, Model, Outputs, Result, Session, SharedTensor};

use crate::common::gpus::open;
use crate::common::{FLOAT, Onnx};

fn textured() -> DeviceBuilder {
    Device::builder("opencl").textures(true)
}

/// Three convolutions, whose activations are `height` rows of `2 * width` texels, and whose widest weight is 72.
fn cnn() -> Vec<u8> {
    let weights = Onnx::default()
        .input("image", FLOAT, &[-1, 3, -1, -1])
        .weight("first", &[8, 3, 3, 3])
        .weight("next", &[8, 8, 3, 3]);
    let nodes = "
        a = Conv image first pads=1,1,1,1
        b = Sin a
        c = Conv b next pads=1,1,1,1
        d = Mul c b
        e = MaxPool d kernel_shape=2,2 strides=2,2
        f = Conv e last
        y = GlobalAveragePool f";
    weights.weight("last", &[5, 8, 1, 1]).nodes(nodes).finish(&["y"])
}

fn run_on_image(session: &mut Session, shape: [usize; 4]) -> Result<Outputs> {
    let pixels: Vec<f32> = (0..shape.iter().product()).map(|index: usize| (index as f32).sin()).collect();
    session.run(&[("image", Input::from_slice(&pixels, &shape))])
}

fn session_on(bytes: Vec<u8>, device: &Device) -> Session {
    Model::from_bytes(bytes, device).unwrap().session().unwrap()
}

#[track_caller]
fn assert_close(got: &SharedTensor, want: &SharedTensor) {
    let cpu = Device::cpu();
    let [a, b] = [got, want].map(|tensor| tensor.read(&cpu).unwrap().as_slice::<f32>().unwrap());
    assert!(got.shape() == want.shape() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4), "{a:?} is not {b:?}");
}

#[test]
fn a_cnn_stays_in_textures_with_no_copy() {
    let model = Model::from_bytes(cnn(), &textured().open().unwrap()).unwrap();
    let listing = model.bytecode();
    let storages: Vec<_> =
        listing.lines().filter(|line| line.contains("alloc_storage") || line.contains("load_const")).collect();
    let count = |place: &str| storages.iter().filter(|line| line.ends_with(place)).count();
    // The two buffers are the last convolution's result, which a reduction reads, and the output.
    assert_eq!(
        [count("@0:texture-weight"), count("@0:global"), listing.matches("device_copy").count()],
        [3, 2, 0],
        "{listing}"
    );
    assert!(count("@0:texture-nhwc") >= 4);
    assert!(!Model::from_bytes(cnn(), &open("opencl")).unwrap().bytecode().contains("texture"), "PoCL is no GPU");
}

#[test]
fn a_tensor_past_the_image_limit_alone_becomes_a_buffer_for_that_run() {
    const LIMIT: usize = 80;
    let (limited, roomy) = (textured().texture_limit(LIMIT).open().unwrap(), textured().open().unwrap());
    let mut sessions = [&limited, &roomy, &Device::cpu()].map(|device| session_on(cnn(), device));
    // Just under, at and over the limit in width and then in height, and back under it.
    for (height, width) in [(4, 39), (4, 40), (4, 41), (79, 4), (80, 4), (81, 4), (4, 39), (200, 200)] {
        let [got, _, want] = sessions.each_mut().map(|session| run_on_image(session, [1, 3, height, width]).unwrap());
        assert_close(&got[0], &want[0]);
        let [limited, all] = [&sessions[0], &sessions[1]].map(|session| session.usage()[0].texture_bytes);
        assert_eq!(limited < all, height > LIMIT || 2 * width > LIMIT, "{height} by {width}");
        assert!(limited > 0, "the weights still fit");
    }
    let mut without = session_on(cnn(), &textured().texture_limit(0).open().unwrap());
    assert_close(
        &run_on_image(&mut without, [2, 3, 6, 6]).unwrap()[0],
        &run_on_image(&mut sessions[2], [2, 3, 6, 6]).unwrap()[0],
    );
    assert_eq!(without.usage()[0].texture_bytes, 0);
}

#[test]
fn the_plan_counts_textures_to_the_byte_and_a_second_run_uploads_only_its_input() {
    let shape = [2, 3, 20, 30];
    let plan = Model::from_bytes(cnn(), &textured().open().unwrap())
        .unwrap()
        .plan(&[("image", &shape)])
        .unwrap()
        .devices
        .remove(0);
    let run_under = |limit| {
        let device = textured().memory_limit(limit).open()?;
        let mut session = Model::from_bytes(cnn(), &device)?.session()?;
        run_on_image(&mut session, shape).map(|_| (device, session))
    };
    assert!(run_under(plan.minimum_limit_bytes - 1).is_err());
    assert_eq!(run_under(plan.minimum_limit_bytes).unwrap().0.memory().peak_bytes, plan.minimum_limit_bytes);
    let (device, mut session) = run_under(usize::MAX).unwrap();
    assert_eq!((device.memory().peak_bytes, session.usage()[0].texture_bytes), (plan.peak_bytes, plan.texture_bytes));

    let before = (device.traffic(), device.pool().stats().driver_calls);
    run_on_image(&mut session, shape).unwrap();
    assert_eq!(device.traffic().uploaded_bytes - before.0.uploaded_bytes, 4 * shape.iter().product::<usize>() as u64);
    assert_eq!((device.traffic().downloaded_bytes, device.pool().stats().driver_calls), (0, before.1));
    drop(session);
    device.trim();
    assert_eq!(device.memory().reserved_bytes, 0);
}

#[test]
fn a_model_splits_over_two_devices_with_half_of_the_weights_on_each() {
    let mut layers = Onnx::default().input("x0", FLOAT, &[-1, 64]);
    for layer in 0..6 {
        let nodes = format!("m{layer} = MatMul x{layer} w{layer}\nx{} = Add m{layer} x0", layer + 1);
        layers = layers.weight(&format!("w{layer}"), &[64, 64]).nodes(&nodes);
    }
    let (bytes, folder) = (layers.finish(&["x6", "x1"]), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("model.onnx"), &bytes).unwrap();
    let devices = [open("opencl:0"), open("opencl:1")];
    let model = Model::load_split(folder.path().join("model.onnx"), &devices.each_ref()).unwrap();

    let x = SharedTensor::from_slice(&devices[0].host(), &[0.01f32; 3 * 64], &[3, 64]).unwrap();
    let mut sessions = [model.session().unwrap(), session_on(bytes, &Device::cpu())];
    let [got, want] = sessions.each_mut().map(|session| session.run(&[("x0", (&x).into())]).unwrap());
    assert!(got[0].is_current(&devices[1]) && got[1].is_current(&devices[0]), "outputs stay where they were made");
    // One activation crosses, and the input goes to both.
    assert_eq!(
        (devices[0].traffic().downloaded_bytes, devices[1].traffic().uploaded_bytes),
        (768, 3 * 64 * 64 * 4 + 2 * 768)
    );
    assert_eq!(sessions[0].usage().iter().map(|usage| usage.launches).collect::<Vec<_>>(), [3, 3, 0]);
    for (planned, device) in model.plan(&[("x0", &[3, 64])]).unwrap().devices.iter().zip(&devices) {
        assert_eq!((planned.weight_bytes, planned.peak_bytes), (3 * 64 * 64 * 4, device.memory().peak_bytes));
    }
    (0..2).for_each(|output| assert_close(&got[output], &want[output]));
}

#[test]
fn what_the_device_declines_runs_on_the_cpu_and_the_plan_says_so() {
    let shape = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 4, 5];
    let nodes = "a = Softmax x\n b = Add a wide\n c = Flatten b\n y = Softmax c";
    let bytes = Onnx::default().input("x", FLOAT, &[4, 5]).weight("wide", &shape).nodes(nodes).finish(&["y"]);
    let model = Model::from_bytes(bytes.clone(), &open("opencl")).unwrap();
    let plan = model.plan(&[]).unwrap();
    let [fallback] = &plan.devices[0].fallbacks[..] else { panic!("{plan:?}") };
    assert_eq!((&fallback.node[..], fallback.copied_bytes), ("Add node for 'b'", 2 * 80));
    assert!(fallback.reason.contains("up to 12 axes") && model.bytecode().matches("device_copy").count() == 2);

    let x: Vec<f32> = (0..20).map(|index| index as f32 / 7.0).collect();
    let mut sessions = [model.session().unwrap(), session_on(bytes, &Device::cpu())];
    let [got, want] = sessions.each_mut().map(|session| session.run(&[("x", Input::from_slice(&x, &[4, 5]))]).unwrap());
    assert_close(&got[0], &want[0]);
    assert_eq!(sessions[0].usage().iter().map(|usage| usage.launches).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn a_bad_index_is_the_same_error_as_on_the_cpu_and_sessions_run_side_by_side() {
    let gpu = Model::from_bytes(common::every_primitive(), &textured().open().unwrap()).unwrap();
    let image = vec![0.5f32; 3 * 6 * 6];
    let compare = |bad: i64| {
        let mut sessions = [gpu.session().unwrap(), session_on(common::every_primitive(), &Device::cpu())];
        let mut run = |ids: [i64; 3]| {
            let inputs =
                [("ids", Input::from_slice(&ids, &[1, 3])), ("image", Input::from_slice(&image, &[1, 3, 6, 6]))];
            sessions.each_mut().map(|session| session.run(&inputs))
        };
        let [got, want] = run([1, bad, 2]).map(|outcome| outcome.unwrap_err().to_string());
        assert_eq!(got, want);
        let [got, want] = run([1, -50, 49]).map(Result::unwrap);
        (0..2).for_each(|output| assert_close(&got[output], &want[output]));
    };
    std::thread::scope(|scope| [50, -51, i64::MIN].into_iter().for_each(|bad| _ = scope.spawn(move || compare(bad))));
}

#[test]
fn a_line_that_is_too_wide_for_the_device_gets_a_row_for_each_pixel() {
    let bytes = Onnx::default()
        .input("x", FLOAT, &[1, 8, 2, 30])
        .weight("w", &[8, 8, 1, 1])
        .nodes("y = Conv x w")
        .finish(&["y"]);
    let listing =
        |limit| Model::from_bytes(bytes.clone(), &textured().texture_limit(limit).open().unwrap()).unwrap().bytecode();
    assert!(
        listing(60).contains("[1, 2, 30, 8] @0:texture-nhwc") && listing(59).contains("[1, 2, 30, 8] @0:texture\n")
    );
}

#[test]
fn a_weight_that_a_convolution_holds_as_a_texture_is_also_a_buffer_for_other_readers() {
    let inputs =
        Onnx::default().input("x", FLOAT, &[1, 4, 5]).input("row", FLOAT, &[1, 3]).input("ids", common::INT64, &[1]);
    let nodes =
        "y = Conv x w group=4\n table = Flatten w\n t = Transpose table\n z = MatMul row t\n picked = Gather table ids";
    let bytes = inputs.weight("w", &[4, 1, 3]).nodes(nodes).finish(&["y", "z", "picked"]);
    let inputs = [
        ("x", Input::from_slice(&[1.0f32; 20], &[1, 4, 5])),
        ("row", Input::from_slice(&[2.0f32; 3], &[1, 3])),
        ("ids", Input::from_slice(&[2i64], &[1])),
    ];
    let [got, want] = [textured().open().unwrap(), Device::cpu()]
        .map(|device| session_on(bytes.clone(), &device).run(&inputs).unwrap());
    (0..3).for_each(|output| assert_close(&got[output], &want[output]));
}
