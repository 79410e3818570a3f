//! Models with the structure of real ones, spelt out as exporters do.

use super::{FLOAT, INT64, Onnx};

/// The sizes of a BERT-like encoder.
#[derive(Clone, Copy)]
pub struct Encoder {
    pub vocabulary: i64,
    pub layers: usize,
    pub heads: i64,
    pub width: i64,
}

impl Encoder {
    /// Takes `ids [batch, length]` and an additive `mask [batch, 1, 1, length]`, and returns `hidden`.
    pub fn build(self) -> Vec<u8> {
        self.layers().nodes(&format!("hidden = Identity x{}", self.layers)).finish(&["hidden"])
    }

    /// The same in `float16`, the mask too. The result is still `float32`.
    pub fn build_in_half(self) -> Vec<u8> {
        self.layers().halved().nodes(&format!("hidden = Cast x{} to={FLOAT}", self.layers)).finish(&["hidden"])
    }

    fn layers(self) -> Onnx {
        let Self { vocabulary, layers, heads, width } = self;
        let mut model = Onnx::default()
            .input("ids", INT64, &[-1, -1])
            .input("mask", FLOAT, &[-1, 1, 1, -1])
            .weight("table", &[vocabulary, width])
            .ints("split", &[0, 0, heads, width / heads])
            .ints("joined", &[0, 0, width])
            .number("root_of_depth", ((width / heads) as f32).sqrt())
            .number("root_of_two", std::f32::consts::SQRT_2)
            .number("one", 1.0)
            .number("half", 0.5)
            .nodes("x0 = Gather table ids");
        for layer in 0..layers {
            let linear =
                |name: &str, x: &str| format!("{name}1@ = MatMul {x} {name}w@\n{name}@ = Add {name}1@ {name}b@");
            let headed = |name: &str, order: &str| {
                let product = linear(name, "x@");
                format!("{product}\n{name}s@ = Reshape {name}@ split\n{name}h@ = Transpose {name}s@ perm={order}")
            };
            let nodes = [
                &headed("q", "0,2,1,3"),
                &headed("k", "0,2,3,1"),
                &headed("v", "0,2,1,3"),
                "scores@ = MatMul qh@ kh@
                scaled@ = Div scores@ root_of_depth
                masked@ = Add scaled@ mask
                weights@ = Softmax masked@
                attended@ = MatMul weights@ vh@
                by_token@ = Transpose attended@ perm=0,2,1,3
                merged@ = Reshape by_token@ joined",
                &linear("o", "merged@"),
                "sum@ = Add o@ x@
                unit@ = LayerNormalization sum@ gain@ shift@",
                &linear("up", "unit@"),
                "shrunk@ = Div up@ root_of_two
                erf@ = Erf shrunk@
                gate@ = Add erf@ one
                gated@ = Mul up@ gate@
                gelu@ = Mul gated@ half",
                &linear("down", "gelu@"),
                "total@ = Add down@ unit@",
                &format!("x{} = LayerNormalization total@ gain@ shift@", layer + 1),
            ];
            model = model.nodes(&nodes.join("\n").replace('@', &format!("_{layer}")).replace("x_", "x"));
            let squares = ["q", "k", "v", "o"].map(|name| (name, [width, width]));
            for (name, shape) in squares.into_iter().chain([("up", [width, 4 * width]), ("down", [4 * width, width])]) {
                model = model.trained(&format!("{name}w_{layer}"), &shape, shape[0]);
                model = model.weight(&format!("{name}b_{layer}"), &shape[1..]);
            }
            model = model.weight(&format!("gain_{layer}"), &[width]).weight(&format!("shift_{layer}"), &[width]);
        }
        model
    }
}

/// The sizes of a Llama-like decoder whose weights have four bits, as ONNX Runtime GenAI builds it.
#[derive(Clone, Copy)]
pub struct Llama {
    pub vocabulary: i64,
    pub layers: usize,
    pub heads: i64,
    pub kv_heads: i64,
    pub width: i64,
    pub hidden_width: i64,
}

impl Llama {
    pub fn build(self) -> Vec<u8> {
        const POSITIONS: i64 = 4096;
        let Self { vocabulary, layers, heads, kv_heads, width, hidden_width } = self;
        let (depth, pairs) = (width / heads, width / heads / 2);
        let angle = |index: i64| (index / pairs) as f32 * 1e4f32.powf((index % pairs) as f32 / -pairs as f32);
        let linear = |model: Onnx, name: &str, x: &str, [k, n]: [i64; 2]| {
            // Nibbles average a half below their zero point, which scales of both signs cancel.
            let model = model.bytes(&format!("{name}.bits"), &[n, k / 32, 16]);
            model.trained(&format!("{name}.scales"), &[n, k / 32], 20 * k).nodes(&format!(
                "{name} = com.microsoft.MatMulNBits {x} {name}.bits {name}.scales K={k} N={n} bits=4 block_size=32"
            ))
        };
        let mut model = Onnx::default()
            .input("input_ids", INT64, &[-1, -1])
            .input("attention_mask", INT64, &[-1, -1])
            .floats("cos", &[POSITIONS, pairs], |index| angle(index).cos())
            .floats("sin", &[POSITIONS, pairs], |index| angle(index).sin())
            .floats("gain", &[width], |_| 1.0)
            .ints("ones", &[1])
            .scalar("one", 1)
            .ints("table_shape", &[vocabulary, width / 2])
            .nodes(
                "lengths = ReduceSum attention_mask ones keepdims=0
                wide_last = Sub lengths ones
                last = Cast wide_last to=6
                shape = Shape attention_mask
                wide_total = Gather shape one
                total = Cast wide_total to=6
                table = Reshape logits.bits table_shape
                x0 = com.microsoft.GatherBlockQuantized table input_ids logits.scales bits=4 block_size=32 quantize_axis=1",
            );
        let mut outputs = vec!["logits".to_owned()];
        for layer in 0..layers {
            let own = |text: &str| text.replace('@', &layer.to_string());
            for part in ["key", "value"] {
                model = model.input(&format!("past_key_values.{layer}.{part}"), FLOAT, &[-1, kv_heads, -1, depth]);
                outputs.push(format!("present.{layer}.{part}"));
            }
            model = model.nodes(&own("a@ = SimplifiedLayerNormalization x@ gain"));
            model = linear(model, &own("qkv@"), &own("a@"), [width, (heads + 2 * kv_heads) * depth]);
            model = model.nodes(&own(&format!(
                "b@,present.@.key,present.@.value = com.microsoft.GroupQueryAttention qkv@ _ _ past_key_values.@.key \
                past_key_values.@.value last total cos sin num_heads={heads} kv_num_heads={kv_heads} do_rotary=1"
            )));
            model = linear(model, &own("o@"), &own("b@"), [width, width]);
            model = model.nodes(&own("c@ = Add x@ o@\n d@ = SimplifiedLayerNormalization c@ gain"));
            model = linear(model, &own("gate@"), &own("d@"), [width, hidden_width]);
            model = linear(model, &own("up@"), &own("d@"), [width, hidden_width]);
            model = model.nodes(&own("e@ = Sigmoid gate@\n f@ = Mul gate@ e@\n g@ = Mul f@ up@"));
            model = linear(model, &own("down@"), &own("g@"), [hidden_width, width]);
            model = model.nodes(&own(&format!("x{} = Add c@ down@", layer + 1)));
        }
        model = model.nodes(&format!("final = SimplifiedLayerNormalization x{layers} gain"));
        linear(model, "logits", "final", [width, vocabulary])
            .finish(&outputs.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

/// ResNet-50, with its batch norms folded away. Takes `image [batch, 3, height, width]`.
pub fn resnet50() -> Vec<u8> {
    let conv = |model: Onnx, name: &str, x: &str, [from, to, size, stride]: [i64; 4]| {
        let (model, pad) = (model.trained(&format!("{name}w"), &[to, from, size, size], from * size * size), size / 2);
        let node = format!("{name} = Conv {x} {name}w {name}b strides={stride},{stride} pads={pad},{pad},{pad},{pad}");
        model.weight(&format!("{name}b"), &[to]).nodes(&node)
    };
    let mut model = conv(Onnx::default().input("image", FLOAT, &[-1, 3, -1, -1]), "stem", "image", [3, 64, 7, 2]);
    model = model.nodes("active = Relu stem\n x0 = MaxPool active kernel_shape=3,3 strides=2,2 pads=1,1,1,1");
    let stages = [(3, 64), (4, 128), (6, 256), (3, 512)];
    let blocks = stages.into_iter().flat_map(|(count, width)| (0..count).map(move |index| (index == 0, width)));
    let mut channels = 64;
    for (block, (is_first, width)) in blocks.enumerate() {
        let (own, stride) = (|text: &str| text.replace('@', &block.to_string()), 1 + i64::from(is_first && block > 0));
        model = conv(model, &own("a@"), &own("x@"), [channels, width, 1, 1]).nodes(&own("b@ = Relu a@"));
        model = conv(model, &own("c@"), &own("b@"), [width, width, 3, stride]).nodes(&own("d@ = Relu c@"));
        model = conv(model, &own("e@"), &own("d@"), [width, 4 * width, 1, 1]);
        model = match is_first {
            true => conv(model, &own("f@"), &own("x@"), [channels, 4 * width, 1, stride]),
            false => model.nodes(&own("f@ = Identity x@")),
        };
        model = model.nodes(&own(&format!("g@ = Add e@ f@\n x{} = Relu g@", block + 1)));
        channels = 4 * width;
    }
    let model = model.trained("classes", &[1000, channels], channels).weight("priors", &[1000]);
    model
        .nodes("mean = GlobalAveragePool x16\n flat = Flatten mean\n y = Gemm flat classes priors transB=1")
        .finish(&["y"])
}

/// A stem, a residual block, a squeezed and excited depthwise block, and a classifier. Takes `image [batch, 3, h, w]`.
pub fn classifier() -> Vec<u8> {
    let weights: [(&str, &[i64]); 8] = [
        ("stem", &[8, 3, 5, 5]),
        ("bias", &[8]),
        ("square", &[8, 8, 3, 3]),
        ("per_channel", &[8, 1, 3, 3]),
        ("squeeze", &[2, 8, 1, 1]),
        ("excite", &[8, 2, 1, 1]),
        ("classes", &[10, 16]),
        ("priors", &[10]),
    ];
    let nodes = "
        a = Conv image stem bias strides=2,2 pads=2,2,2,2
        b = Relu a
        c = MaxPool b kernel_shape=3,3 strides=2,2 pads=1,1,1,1
        d = Conv c square bias pads=1,1,1,1
        e = Add d c
        f = Relu e
        g = Conv f per_channel bias group=8 pads=1,1,1,1
        h = HardSwish g
        i = GlobalAveragePool h
        j = Conv i squeeze
        k = Conv j excite
        l = Sigmoid k
        m = Mul h l
        n = Concat m f axis=1
        o = GlobalAveragePool n
        p = Flatten o
        q = Gemm p classes priors transB=1
        y = Softmax q";
    let model = Onnx::default().input("image", FLOAT, &[-1, 3, -1, -1]);
    weights.into_iter().fold(model, |model, (name, shape)| model.weight(name, shape)).nodes(nodes).finish(&["y"])
}
