//! Decoders, against a plain session that is given the whole text each time.

mod common;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenstow::{CacheType, DType, Decoder, Device, ErrorKind, Input, Model, Outputs, Session, f16};
use tracing::span::Attributes;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::gpus::{StandIn, open};
use crate::common::{FLOAT, INT64, Onnx};

const CACHES: [CacheType; 3] = [CacheType::F32, CacheType::F16, CacheType::Int8];

/// The tiny models that exporters have written.
fn exported() -> Vec<PathBuf> {
    let folders = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/decoders")).unwrap();
    let mut models: Vec<_> =
        folders.map(|folder| folder.unwrap().path().join("model.onnx")).filter(|path| path.exists()).collect();
    models.sort();
    assert!(models.len() >= 3);
    models
}

/// One layer whose caches are concatenations: the values `[1, past, 8]`, and the keys transposed if `keys_last`.
/// It has no mask, so it agrees with a plain session only on the last token.
fn concatenating(keys_last: bool, extra_nodes: &str) -> Onnx {
    let inputs = Onnx::default().input("input_ids", INT64, &[-1, -1]).input("position_ids", INT64, &[-1, -1]);
    let inputs = inputs.input("past_keys", FLOAT, if keys_last { &[-1, 8, -1] } else { &[-1, -1, 8] });
    let weights = inputs.input("past_values", FLOAT, &[-1, -1, 8]).weight("words", &[50, 8]).weight("places", &[40, 8]);
    let keys = match keys_last {
        true => "new_keys = Transpose k perm=0,2,1\n keys = Concat past_keys new_keys axis=2\n columns = Identity keys",
        false => "keys = Concat past_keys k axis=1\n columns = Transpose keys perm=0,2,1",
    };
    weights.weight("square", &[8, 8]).weight("head", &[8, 50]).nodes(&format!(
        "a = Gather words input_ids
         b = Gather places position_ids
         x = Add a b
         k = MatMul x square
         {keys}
         values = Concat past_values x axis=1
         scores = MatMul x columns
         weights = Softmax scores
         attended = MatMul weights values
         hidden = Add attended x
         logits = MatMul hidden head
         {extra_nodes}"
    ))
}

fn saved(folder: &tempfile::TempDir, bytes: Vec<u8>) -> PathBuf {
    let path = folder.path().join(format!("{}.onnx", std::fs::read_dir(folder).unwrap().count()));
    std::fs::write(&path, bytes).unwrap();
    path
}

fn text(len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| (index * index + 3 * index) % 47).collect()
}

/// Runs `tokens` after `past` others, and returns the last logits. Unless the session keeps its caches, they are empty.
fn run(model: &Model, session: &mut Session, past: Option<usize>, tokens: &[u32]) -> Vec<f32> {
    let (infos, outputs, start) = (model.inputs(), model.outputs(), past.unwrap_or(0) as i64);
    let mut presents = outputs.iter().skip(1);
    let given = infos.iter().filter_map(|info| {
        let values: Vec<i64> = match &info.name[..] {
            "input_ids" => tokens.iter().map(|&token| token.into()).collect(),
            "attention_mask" => vec![1; start as usize + tokens.len()],
            "position_ids" => (start..).take(tokens.len()).collect(),
            _ if past.is_some() => return None,
            _ => {
                let sizes = presents.next().unwrap().shape.iter().enumerate();
                return Some((
                    info,
                    Vec::new(),
                    sizes.map(|(axis, size)| size.unwrap_or((axis == 0).into())).collect(),
                ));
            }
        };
        let shape = vec![1, values.len()];
        Some((info, values, shape))
    });
    let given: Vec<(_, _, Vec<usize>)> = given.collect();
    let inputs: Vec<_> = given
        .iter()
        .map(|(info, values, shape)| match info.dtype {
            DType::I64 => (&info.name[..], Input::from_slice(values, shape)),
            dtype => (&info.name[..], Input::from_bytes(dtype, &[], shape).unwrap()),
        })
        .collect();
    let mut results = Outputs::default();
    session.run_into(&inputs, &mut results).unwrap();
    let (vocabulary, guard) = (*results[0].shape().last().unwrap(), results[0].read(&Device::cpu()).unwrap());
    let all: Vec<f32> = match guard.as_slice::<f16>() {
        Ok(halves) => halves.iter().map(|half| half.to_f32()).collect(),
        Err(_) => guard.as_slice().unwrap().to_vec(),
    };
    all[all.len() - vocabulary..].into()
}

fn expected(path: &Path, tokens: &[u32]) -> Vec<f32> {
    let model = Model::load(path, &Device::cpu()).unwrap();
    run(&model, &mut model.session().unwrap(), None, tokens)
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, path: &Path) {
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    let error = norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
    assert!(actual.len() == expected.len() && error < tolerance, "{}: the error is {error}", path.display());
}

/// Rounding a cache can tip the rounding of 8-bit activations, so exported models get one tolerance for all caches.
const QUANTISED: f32 = 0.04;

/// Feeds a prompt, single tokens and a few at once, and then other tokens from an earlier position.
fn follow_text(path: &Path, device: &Device, cache: CacheType, tolerance: f32) {
    let (mut decoder, tokens) = (Decoder::builder(path, 40).cache(cache).open(device).unwrap(), text(40));
    for end in [7, 8, 9, 10, 11, 14, 17, 20, 39, 40] {
        let logits = decoder.feed(&tokens[decoder.len()..end]).unwrap().to_vec();
        if [7, 11, 20, 40].contains(&end) {
            assert_close(&logits, &expected(path, &tokens[..end]), tolerance, path);
        }
    }
    decoder.truncate(5);
    assert_close(decoder.feed(&[2]).unwrap(), &expected(path, &[&tokens[..5], &[2]].concat()), tolerance, path);
    assert_eq!((decoder.len(), decoder.cache()), (6, cache));
}

/// Counts the regions that `job` binds.
fn bindings(job: impl FnOnce()) -> usize {
    struct Counter(Arc<AtomicUsize>);
    impl<S: tracing::Subscriber> Layer<S> for Counter {
        fn on_new_span(&self, span: &Attributes<'_>, _: &tracing::Id, _: Context<'_, S>) {
            self.0.fetch_add((span.metadata().name() == "bind").into(), Relaxed);
        }
    }
    let count = Arc::default();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Counter(Arc::clone(&count))), job);
    count.load(Relaxed)
}

#[test]
fn exported_models_follow_a_text_with_each_type_of_cache() {
    for path in exported() {
        CACHES.into_iter().for_each(|cache| follow_text(&path, &Device::cpu(), cache, QUANTISED));
    }
}

#[test]
fn concatenated_caches_follow_a_text_along_any_axis() {
    let folder = tempfile::tempdir().unwrap();
    for (keys_last, caches) in [(false, &CACHES[..]), (true, &CACHES[..2])] {
        let path = saved(&folder, concatenating(keys_last, "").finish(&["logits", "keys", "values"]));
        for (&cache, tolerance) in caches.iter().zip([1e-5, 1e-3, 1e-2]) {
            follow_text(&path, &Device::cpu(), cache, tolerance);
        }
    }
}

#[test]
fn gpus_follow_a_text_and_move_only_tokens_and_logits() {
    let (_stand_in, folder) = (StandIn::unless_there_is_a_card(), tempfile::tempdir().unwrap());
    let by_hand = saved(&folder, concatenating(false, "").finish(&["logits", "keys", "values"]));
    let built = exported().into_iter().find(|path| path.with_file_name("genai_config.json").exists()).unwrap();
    for device in ["opencl", "cuda"].map(open) {
        follow_text(&by_hand, &device, CacheType::Int8, 1e-2);
        follow_text(&built, &device, CacheType::F16, QUANTISED);

        let mut decoder = Decoder::builder(&built, 40).open(&device).unwrap();
        decoder.feed(&text(30)).unwrap();
        let before = device.traffic();
        decoder.feed(&[1]).unwrap();
        let after = device.traffic();
        assert!(after.uploaded_bytes - before.uploaded_bytes < 512, "{before:?}, then {after:?}");
        assert!(after.downloaded_bytes - before.downloaded_bytes <= 4 * decoder.vocab_size() as u64 + 64);
    }
}

#[test]
fn a_growing_length_binds_no_region_anew() {
    for path in exported() {
        let (mut decoder, tokens) = (Decoder::builder(&path, 150).open(&Device::cpu()).unwrap(), text(150));
        let mut feed = |range: std::ops::Range<usize>| {
            tokens[range].chunks(1).for_each(|token| assert!(decoder.feed(token).is_ok()))
        };
        feed(0..5);
        // A model may take another branch from some length on.
        assert!(bindings(|| feed(5..150)) <= 2, "{}", path.display());

        let model = Model::load(&path, &Device::cpu()).unwrap();
        let (mut session, mut last) = (model.session().unwrap(), Vec::new());
        session.keep_cache(1, 60).unwrap();
        let count =
            bindings(|| (0..60).for_each(|past| last = run(&model, &mut session, Some(past), &tokens[past..=past])));
        assert!((1..=6).contains(&count), "{} binds {count} times", path.display());
        assert_close(&last, &expected(&path, &tokens[..60]), QUANTISED, &path);
    }
}

#[test]
fn the_plan_is_the_peak_and_the_least_limit_is_tight() {
    let limited = |bytes| Device::builder("cpu").threads(2).memory_limit(bytes).open().unwrap();
    for path in exported() {
        let (builder, tokens, free) =
            (Decoder::builder(&path, 60), text(60), Device::builder("cpu").threads(2).open().unwrap());
        let plan = builder.plan(&free).unwrap();
        assert!(plan.fits && plan.memory.exact && plan.longest_context.is_none());
        let mut decoder = builder.open(&free).unwrap();
        let (at_open, least) = (free.memory().peak_bytes, plan.memory.devices[0].minimum_limit_bytes);
        for part in [&tokens[..33], &tokens[33..34], &tokens[34..36], &tokens[36..]] {
            decoder.feed(part).unwrap();
        }
        assert_eq!([at_open, free.memory().peak_bytes], [plan.memory.devices[0].peak_bytes; 2], "{}", path.display());

        let mut decoder = builder.open(&limited(least)).unwrap();
        assert_close(decoder.feed(&tokens).unwrap(), &expected(&path, &tokens), QUANTISED, &path);
        let refusal = builder.open(&limited(least - 1)).unwrap_err();
        let longest = builder.plan(&limited(least - 1)).unwrap().longest_context.unwrap();
        let message = refusal.to_string();
        assert!(message.starts_with("a context of 60 needs") && message.len() < 300, "{message}");
        assert!(refusal.kind() == ErrorKind::OverLimit && message.ends_with(&format!("that fits is {longest}")));
        Decoder::builder(&path, longest).open(&limited(least - 1)).unwrap().feed(&tokens[..longest]).unwrap();
        assert!(Decoder::builder(&path, longest + 1).open(&limited(least - 1)).is_err());
    }
}

#[test]
fn only_the_last_logits_are_computed_and_a_long_prompt_goes_in_pieces() {
    let folder = tempfile::tempdir().unwrap();
    let wide = concatenating(false, "all = MatMul hidden wide").weight("wide", &[8, 20_000]);
    let plan =
        Decoder::builder(saved(&folder, wide.finish(&["all", "keys", "values"])), 40).plan(&Device::cpu()).unwrap();
    let (row, memory) = (20_000 * 4, &plan.memory.devices[0]);
    assert!(plan.piece == 40 && memory.arena_bytes < row && memory.output_bytes < 2 * row, "{plan:?}");

    for path in exported() {
        let mut decoder = Decoder::builder(&path, 300).open(&Device::cpu()).unwrap();
        let tokens = text(decoder.context());
        assert_close(decoder.feed(&tokens).unwrap(), &expected(&path, &tokens), QUANTISED, &path);
    }
}

#[test]
fn a_refused_feed_names_its_cause_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = saved(&folder, concatenating(false, "").finish(&["logits", "keys", "values"]));
    let mut decoder = Decoder::builder(&path, 1000).cache(CacheType::F32).open(&Device::cpu()).unwrap();
    assert_eq!((decoder.context(), decoder.vocab_size()), (40, 50), "the model has 40 positions");
    decoder.feed(&text(3)).unwrap();
    for (tokens, cause) in [
        (vec![], "there are no tokens to feed"),
        (vec![1, 50], "token 50 is out of range: the vocabulary has 0 to 49"),
        (text(38), "the context is full: it holds 3 of 40 tokens, and has no room for 38 more"),
    ] {
        let error = decoder.feed(&tokens).unwrap_err();
        assert_eq!((error.kind(), &error.to_string()[..], decoder.len()), (ErrorKind::InvalidInput, cause, 3));
    }
    decoder.truncate(10);
    decoder.cancel_handle().cancel();
    assert_close(decoder.feed(&text(5)[3..]).unwrap(), &expected(&path, &text(5)), 1e-5, &path);
}

#[test]
fn a_model_that_is_no_decoder_is_refused_by_what_it_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let (usual, outputs) = (|| concatenating(false, ""), ["logits", "keys", "values"]);
    let digits = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/digits/model.onnx")).unwrap();
    for (bytes, cause) in [
        (digits, "it has no input of tokens"),
        (usual().finish(&["logits"]), "none of its outputs is an input with the new positions appended"),
        (usual().finish(&["logits", "keys"]), "the model also takes 'past_values'"),
        (usual().input("image", FLOAT, &[1, 3]).finish(&outputs), "the model also takes 'image'"),
        (
            concatenating(false, "some = NonZero hidden").finish(&["logits", "keys", "values", "some"]),
            "depends on data",
        ),
        (usual().finish(&["keys", "values"]), "it returns no logits"),
        (concatenating(false, "best = ArgMax logits axis=2").finish(&["best", "keys", "values"]), "cannot be logits"),
    ] {
        let message = Decoder::builder(saved(&folder, bytes), 8).open(&Device::cpu()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.len() < 200, "{message}");
    }
    let path = saved(&folder, usual().finish(&outputs));
    assert!(Decoder::builder(&path, 0).open(&Device::cpu()).unwrap_err().to_string().contains("at least one token"));
}

#[test]
fn a_cache_that_more_than_attention_reads_keeps_its_type() {
    let folder = tempfile::tempdir().unwrap();
    let nodes = "mean = ReduceMean values axes=1\n shift = MatMul mean head\n shifted = Add logits shift";
    let path = saved(&folder, concatenating(false, nodes).finish(&["shifted", "keys", "values"]));
    assert_eq!(Decoder::builder(&path, 8).open(&Device::cpu()).unwrap().cache(), CacheType::F32);
    follow_text(&path, &Device::cpu(), CacheType::F32, 1e-5);
    let refusal = Decoder::builder(&path, 8).cache(CacheType::Int8).open(&Device::cpu()).unwrap_err();
    assert!(refusal.to_string().contains("cannot be int8: that takes one which only attention reads"), "{refusal}");
}

#[test]
fn a_saved_decoder_gives_the_same_logits_and_keeps_its_type_of_cache() {
    let (folder, cpu, tokens) = (tempfile::tempdir().unwrap(), Device::cpu(), text(9));
    let (path, stow) =
        (saved(&folder, concatenating(false, "").finish(&["logits", "keys", "values"])), folder.path().join("m.stow"));
    for source in exported().iter().chain([&path]) {
        let builder = Decoder::builder(source, 16).cache(CacheType::Int8);
        builder.save(&cpu, &stow).unwrap();
        let (mut first, mut second) = (builder.open(&cpu).unwrap(), Decoder::builder(&stow, 30).open(&cpu).unwrap());
        assert_eq!(first.feed(&tokens).unwrap(), second.feed(&tokens).unwrap());
        assert_eq!(second.cache(), CacheType::Int8);
    }
    assert!(
        Decoder::builder(&stow, 30)
            .cache(CacheType::F16)
            .open(&cpu)
            .unwrap_err()
            .to_string()
            .contains("compiled with int8")
    );

    // A file that was saved as an ordinary model serves too.
    Model::load(&path, &cpu).unwrap().save(&stow).unwrap();
    follow_text(&stow, &cpu, CacheType::F32, 1e-5);
}

#[test]
fn a_decoder_goes_on_working_however_many_open_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let wide = concatenating(false, "all = MatMul hidden wide").weight("wide", &[8, 20_000]);
    let path = saved(&folder, wide.finish(&["all", "keys", "values"]));
    for limit in (1_000_000..3_000_000).step_by(230_000) {
        let device = Device::builder("cpu").threads(1).memory_limit(limit).open().unwrap();
        let mut decoders: Vec<_> = (0..8).map_while(|_| Decoder::builder(&path, 40).open(&device).ok()).collect();
        assert!((1..8).contains(&decoders.len()));
        for decoder in &mut decoders {
            decoder.feed(&text(39)).unwrap();
            decoder.feed(&[1]).unwrap();
        }
    }
}

#[test]
fn a_text_that_takes_another_branch_is_computed_again() {
    let arm = |node: &str| Onnx::default().nodes(&format!("chosen = {node} a")).graph(&["chosen"]);
    let inputs = Onnx::default().input("input_ids", INT64, &[-1, -1]).input("attention_mask", INT64, &[-1, -1]);
    let weights = inputs.input("past", FLOAT, &[-1, -1, 8]).weight("words", &[50, 8]).weight("head", &[8, 50]);
    let choice = weights.scalar("one", 1).scalar("long", 300).nodes(
        "a = Gather words input_ids
         sizes = Shape attention_mask
         total = Gather sizes one
         is_long = Greater total long
         x = If is_long",
    );
    let model = choice.subgraph("then_branch", arm("Cos")).subgraph("else_branch", arm("Sin")).nodes(
        "present = Concat past x axis=1
         mean = ReduceMean present axes=1
         logits = MatMul mean head",
    );
    let (folder, tokens) = (tempfile::tempdir().unwrap(), text(600));
    let path = saved(&folder, model.finish(&["logits", "present"]));
    let mut decoder = Decoder::builder(&path, 600).open(&Device::cpu()).unwrap();
    for (kept, end) in [(0, 600), (290, 300), (300, 301), (301, 302)] {
        decoder.truncate(kept);
        assert_close(decoder.feed(&tokens[kept..end]).unwrap(), &expected(&path, &tokens[..end]), 1e-5, &path);
    }
}

#[test]
fn a_model_that_slices_its_positions_has_a_context_of_as_many() {
    let nodes = "sizes = Shape values
                 total = Gather sizes second
                 rows = Slice table first total first
                 placed = Add values rows
                 mean = ReduceMean placed axes=1
                 result = MatMul mean head";
    let model = concatenating(false, nodes).ints("first", &[0]).ints("second", &[1]).weight("table", &[25, 8]);
    let folder = tempfile::tempdir().unwrap();
    let path = saved(&folder, model.finish(&["result", "keys", "values"]));
    assert_eq!(Decoder::builder(path, 1000).open(&Device::cpu()).unwrap().context(), 25);
}
