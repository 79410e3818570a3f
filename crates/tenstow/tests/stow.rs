//! Damage to compiled models.

use std::path::Path;

use tenstow::{DType, Device, Input, Model, Result, SharedTensor};

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stow").join(name)).unwrap()
}

/// The bytes of each output, for inputs of the fixtures' shapes.
fn run(file: Vec<u8>, cpu: &Device) -> Result<Vec<Vec<u8>>> {
    let model = Model::from_bytes(file, cpu)?;
    let mut tensors = Vec::new();
    for info in model.inputs() {
        let shape: &[usize] = match &info.name[..] {
            "x" if !info.has_rank => &[1, 2],
            "x" => &[3, 5],
            "boxes" => &[1, 3, 4],
            "scores" => &[1, 1, 3],
            "image" => &[1, 3, 6, 7],
            "line" => &[1, 4, 9],
            "exact" => &[2, 3],
            "ids" => &[1, 2],
            "past" => &[1, 3, 32],
            _ => &[],
        };
        let mut tensor = SharedTensor::new(if info.dtype == DType::I64 { DType::I64 } else { DType::F32 }, shape);
        let guard = tensor.write_only(cpu)?;
        if info.dtype == DType::I64 { guard.fill(2i64) } else { guard.fill(0.75f32) }?;
        tensors.push((info.name, tensor));
    }
    let inputs: Vec<_> = tensors.iter().map(|(name, tensor)| (&name[..], Input::from(tensor))).collect();
    // A damaged loop may never end, and a plan gives up on that.
    model.plan_for(&inputs)?;
    let mut session = model.session()?;
    let (handle, (done, waiting)) = (session.cancel_handle(), std::sync::mpsc::channel::<()>());
    std::thread::spawn(move || {
        waiting.recv_timeout(std::time::Duration::from_secs(2)).inspect_err(|_| handle.cancel())
    });
    let outputs = session.run(&inputs)?;
    drop(done);
    outputs.iter().map(|(_, tensor)| Ok(tensor.read(cpu)?.as_bytes()?.to_vec())).collect()
}

#[test]
fn any_cut_is_an_error_and_any_flipped_byte_is_one_or_changes_nothing() {
    let (whole, cpu) = (fixture("v1/decoder.stow"), Device::cpu());
    let expected = run(whole.clone(), &cpu).unwrap();
    // Padding is most of the file, and every byte of it is like the next.
    let is_padding = |at: usize| whole[at.saturating_sub(8)..whole.len().min(at + 8)].iter().all(|&byte| byte == 0);
    for at in (0..whole.len())
        .filter(|&at| at < 2048 || !is_padding(at) && at % 5 == 0 || at % 101 == 0 || at + 64 > whole.len())
    {
        assert!(run(whole[..at].to_vec(), &cpu).is_err(), "cut at {at}");
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        assert!(run(flipped, &cpu).ok().is_none_or(|outputs| outputs == expected), "flipped at {at}");
    }
}

/// Gives a changed description the checksums that let it reach the verifier.
fn reseal(file: &mut [u8], description: std::ops::Range<usize>) {
    let checksum = crc32fast::hash(&file[description]);
    file[40..44].copy_from_slice(&checksum.to_le_bytes());
    let checksum = crc32fast::hash(&file[..44]);
    file[44..48].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn no_change_to_a_program_causes_a_panic() {
    let rounds = std::env::var("TENSTOW_TEST_ROUNDS").map_or(1500, |rounds| rounds.parse().unwrap());
    let (cpu, mut state) = (Device::builder("cpu").threads(1).memory_limit(8 << 20).open().unwrap(), 1u64);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    let mut ran = 0;
    for whole in ["v1/control.stow", "v1/decoder.stow", "v1/textures.stow", "v2/variants.stow"].map(fixture) {
        let description = 48..48 + u32::from_le_bytes(whole[16..20].try_into().unwrap()) as usize;
        for _ in 0..rounds {
            let mut file = whole.clone();
            for _ in 0..=random(2) {
                // Small numbers are the codes, registers and expressions; the rest is mostly names.
                let at = std::iter::repeat_with(|| 48 + random(description.len())).find(|&at| whole[at] < 64).unwrap();
                file[at] = if random(2) == 0 { random(24) as u8 } else { file[at] ^ 1 << random(3) };
            }
            reseal(&mut file, description.clone());
            ran += usize::from(run(file, &cpu).is_ok());
        }
    }
    assert!(ran > rounds / 10, "only {ran} changed programs got as far as their kernels");
}
