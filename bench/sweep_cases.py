"""The cases of the sweep, in the notation of `sweep_model`."""

import re
from itertools import product

from sweep_model import element_type

WITHOUT_PEER = "DequantizePacked Expm1 GeGLU GroupedMatMul Log1p LogCumSumExp Pack SwiGLU Unpack".split()
WITHOUT_CPU_PEER = "ms.BiasAdd ms.BiasSplitGelu ms.GemmFastGelu ms.GroupNorm ms.NhwcConv ms.SkipGroupNorm".split()
WITHOUT_CPU_PEER += ["ConstantFill"]

# Shapes that many cases share. A plane has half a million elements.
SHAPES = {
    "PLANE": "[512,1024]",
    "TALL": "[131072,4]",
    "FLAT": "[524288]",
    "IMAGE": "[1,64,96,96]",
    "PHOTO": "[1,3,480,640]",
    "TOKENS": "[4,128,768]",
    "HEADS": "[4,12,128,64]",
}


def expand(table: str) -> list[str]:
    """The cases of a table. `(|a|b|)` in a line stands for each of the choices, and `T` for the line's first choice.

    A line that is indented continues the one before it.
    """
    cases = []
    for line in re.sub(r"\n +", " ", table).strip().splitlines():
        parts = re.split(r"\(\|(.*?)\|\)", line)
        for chosen in product(*(part.split("|") if index % 2 else [part] for index, part in enumerate(parts))):
            case = re.sub(r"\bT\b", chosen[1], "".join(chosen)) if len(chosen) > 1 else line
            cases.append(re.sub(r":(" + "|".join(SHAPES) + ")", lambda name: SHAPES[name[1]], case))
    return cases


FUNCTIONS = """
(|Abs|Neg|Relu|Sign|Ceil|Floor|Round|Exp|Erf|Tanh|Sigmoid|Softplus|Softsign|IsNaN|IsInf|)(f32:PLANE)
(|Sin|Cos|Tan|Atan|Sinh|Cosh|Asinh|)(f32:PLANE)
(|Sin|Cos|)(f32:PLANE~-5000..5000)
(|Asin|Acos|Atanh|)(f32:PLANE~-0.99..0.99)
(|Log|Sqrt|Reciprocal|Acosh|)(f32:PLANE~1..100)
(|Celu|Elu|Selu|Gelu|HardSigmoid|HardSwish|LeakyRelu|Mish|Shrink|ThresholdedRelu|)(f32:PLANE)
(|Gelu<approximate="tanh">|ms.Gelu|ms.FastGelu|ms.QuickGelu|)(f32:PLANE)
(|ms.BiasGelu|ms.FastGelu|)(f32:PLANE, const f32[1024])
@24 Swish(f32:PLANE)
(|Abs|Neg|Relu|Floor|Round|Exp|Tanh|Sigmoid|Sin|Cos|IsNaN|)((|f16|f64|):PLANE)
(|Log|Sqrt|Reciprocal|)((|f16|f64|):PLANE~1..100)
(|Erf|Gelu|)(f16:PLANE)
(|Abs|Neg|Sign|BitwiseNot|)((|i8|i32|i64|):PLANE)
Relu((|i8|i32|):PLANE)
Not(b8:PLANE)
Clip((|f16|f32|f64|i8|u8|i32|i64|):PLANE, T=0, T=6)
PRelu(f32:IMAGE, const f32(|[1]|[64,1,1]|))
"""

ARITHMETIC = """
Add((|f16|f32|f64|i8|u8|i16|i32|i64|):PLANE, T(|:PLANE|[1024]|=3|))
Sub((|f32|f64|u8|i32|i64|):PLANE, T:PLANE)
Mul((|f16|f32|f64|u8|i32|i64|):PLANE, T(|:PLANE|=3|))
Div((|f16|f32|f64|u8|i32|i64|):PLANE, T(|:PLANE~1..100|=7|))
Add((|f32|i64|):PLANE, T[512,1])
Add((|f32|i64|)[512,1], T[1,1024])
Add((|f32|i32|):TALL, T(|[4]|[131072,1]|))
Mul(f32:IMAGE, f32(|[64,1,1]|[1,1,96,96]|[96]|[96,1]|))
Mul(f32[1,480,640,3], const f32[3])
Mul(f32[8,512,7,7], f32[8,512,1,1])
Sub(f32[400,1,3], f32[1,400,3])
Add(f32[4,12,128,128], f32(|[4,1,1,128]|[1,12,128,128]|))
Pow(f32:PLANE~0.1..4, (|f32=2|f32=3|f32=0.5|f32=-1|f32=1.7|i64=2|f32:PLANE|))
Pow((|f16|f64|):PLANE~0.1..4, T=(|2|1.7|))
Pow((|i32|i64|):PLANE, T=2)
Pow(f32=10000, f32:PLANE~0..1)
Mod((|u8|i32|i64|):PLANE, T(|:PLANE~1..100|=7|))
Mod<fmod=1>((|f32|f64|i32|):PLANE, T:PLANE~1..100)
Max((|f16|f32|f64|i32|i64|):PLANE, T(|:PLANE|=0|))
Min((|f32|i32|i64|):PLANE, T:PLANE)
(|Sum|Mean|Max|)(f32:PLANE, f32:PLANE, f32:PLANE)
Equal((|b8|f32|i32|i64|):PLANE, T(|:PLANE|=1|))
Less((|f16|f32|f64|u8|i32|i64|):PLANE, T(|:PLANE|=1|))
(|Greater|GreaterOrEqual|LessOrEqual|)(f32:PLANE, f32:PLANE)
LessOrEqual(i64[512,1], i64[1,1024])
(|And|Or|Xor|)(b8:PLANE, b8(|:PLANE|[1024]|))
BitwiseAnd((|u8|i32|i64|):PLANE, T(|:PLANE|=15|))
(|BitwiseOr|BitwiseXor|)(i32:PLANE, i32:PLANE)
BitShift<direction="RIGHT">((|u8|u32|u64|):PLANE, T(|:PLANE~0..8|=4|))
BitShift<direction="LEFT">(u32:PLANE, u32=4)
Where(b8:PLANE, (|f16|f32|f64|u8|i32|i64|):PLANE, T:PLANE)
Where(b8[4,1,1,128], f32[4,12,128,128], f32=-10000)
@26 BitCast<to=6>(f32:PLANE)
CastLike(f32:PLANE, f16[1])
@26 t = Cast<to=16>(f32:PLANE) y = BitCast<to=4>(t)
@26 t = BitCast<to=16>(u16:PLANE~15000..17000) y = Cast<to=1>(t)
"""

CAST_TARGETS = {
    "f32": "f16 f64 i8 u8 i16 i32 i64 b8",
    "f16": "f32 f64 i32 i64 b8",
    "f64": "f16 f32 i32 i64",
    "u8": "f16 f32 i8 i32 i64 b8",
    "i8": "f32 i32",
    "i16": "f32",
    "i32": "f16 f32 f64 u8 i64 b8",
    "i64": "f16 f32 f64 u8 i32 b8",
    "b8": "f16 f32 u8 i32 i64",
}
CASTS = "\n".join(
    f"Cast<to={element_type(target)}>({source}:PLANE{'~0..100' * (source != 'b8')})"
    for source, targets in CAST_TARGETS.items()
    for target in targets.split()
)

REDUCTIONS = """
Reduce(|Sum|Mean|Max|Min|L1|L2|SumSquare|LogSumExp|)(f32:PLANE, i64=(|[0]|[1]|[0,1]|))
Reduce(|Prod|LogSum|)(f32:PLANE~0.99..1.01, i64=(|[0]|[1]|))
Reduce(|Sum|Max|)((|f16|f64|i32|i64|):PLANE, i64=(|[0]|[1]|[0,1]|))
Reduce(|Mean|Min|)((|f64|i32|):PLANE, i64=[1])
ReduceMax((|u8|b8|):PLANE, i64=(|[0]|[1]|))
Reduce(|Sum|Max|L2|)(f32:TALL, i64=(|[0]|[1]|))
Reduce(|Mean|Max|)(f32:IMAGE, i64=(|[1]|[2]|[2,3]|[1,3]|))
ReduceMean(f32[8,64,32,32], i64=[0,2,3])
ReduceMean(f32(|:PHOTO|[32,512,7,7]|), i64=(|[1]|[2,3]|))
Arg(|Max|Min|)<axis=(|0|1|)>(f32:PLANE)
ArgMax<axis=(|0|1|)>((|f16|f64|u8|i32|i64|):PLANE)
ArgMax<axis=1, select_last_index=1>(f32:PLANE)
ArgMax<axis=1>(f32(|:TALL|[1,21,160,160]|[1,500000]|))
(|Softmax|LogSoftmax|Hardmax|)<axis=(|0|1|)>(f32:PLANE)
(|Softmax|LogSoftmax|)<axis=1>((|f32:TALL|f32[32768,10]|f32[1,21,160,160]|f32[4,128000]|f16:PLANE|f64:PLANE|))
Softmax<axis=2>(f32[1,4,16,8400])
CumSum((|f32|f64|i32|i64|):PLANE, i64=(|0|1|))
CumSum(|<exclusive=1>|<reverse=1>|)(f32:PLANE, i64=1)
CumSum(f32(|:FLAT|:TALL|), i64=-1)
@26 CumProd(f32:PLANE~0.99..1.01, i64=(|0|1|))
(|NegativeLogLikelihoodLoss|SoftmaxCrossEntropyLoss|)(f32:PLANE, i64[512]~0..1024)
(|NegativeLogLikelihoodLoss|SoftmaxCrossEntropyLoss|)<ignore_index=0>(f32[1,21,160,160], i64[1,160,160]~0..21,
  const f32[21]~0..1)
"""

NORMALISATIONS = """
LayerNormalization((|f16|f32|f64|):TOKENS, const T[768], const T[768])
LayerNormalization(f32[16384,(|8|32|)], const f32[T], const f32[T])
LayerNormalization<axis=1>(f32:IMAGE, const f32[64,96,96])
y, y1, y2 = LayerNormalization(f32:TOKENS, const f32[768], const f32[768])
@23 RMSNormalization((|f16|f32|):TOKENS, const T[768])
SimplifiedLayerNormalization(f32:TOKENS, const f32[768])
ms.SkipLayerNormalization((|f16|f32|):TOKENS, T:TOKENS, const T[768], const T[768], const T[768])
ms.SkipSimplifiedLayerNormalization(f32:TOKENS, f32:TOKENS, const f32[768])
y, y1 = ms.EmbedLayerNormalization(i32[4,128]~0..1000, i32[4,128]~0..2, const f32[1000,768], const f32[128,768],
  const f32[2,768], const f32[768], const f32[768])
BatchNormalization((|f16|f32|f64|):IMAGE, const T[64], const T[64], const T[64], const T[64]~1..2)
BatchNormalization(f32(|[8192,64]|[128,64,7,7]|), const f32[64], const f32[64], const f32[64], const f32[64]~1..2)
InstanceNormalization((|f16|f32|)(|:IMAGE|[128,64,7,7]|), const T[64], const T[64])
GroupNormalization<num_groups=(|1|32|)>(f32:IMAGE, const f32[64], const f32[64])
LpNormalization<p=(|1|2|), axis=(|0|1|)>(f32:PLANE)
MeanVarianceNormalization(f32[8,64,32,32])
LRN<size=5>(f32:IMAGE)
"""

POOLING = """
(|MaxPool|AveragePool|LpPool|)<kernel_shape=[2,2], strides=[2,2]>(f32(|:IMAGE|:PHOTO|))
(|MaxPool|AveragePool|)<kernel_shape=[3,3], pads=[1,1,1,1], strides=(|[1,1]|[2,2]|)>(f32(|:IMAGE|[1,1,512,512]|))
(|MaxPool|AveragePool|)<kernel_shape=[13,13], pads=[6,6,6,6]>(f32[1,256,20,20])
(|MaxPool|AveragePool|)<kernel_shape=[8,8], strides=[8,8]>(f32:IMAGE)
(|MaxPool|AveragePool|)<kernel_shape=[3], strides=[2]>(f32(|[1,64,8000]|[1,1,500000]|))
(|MaxPool|AveragePool|)<kernel_shape=[2,2,2], strides=[2,2,2]>(f32[1,16,32,32,32])
MaxPool<kernel_shape=[3,3], dilations=[2,2]>(f32:IMAGE)
MaxPool<kernel_shape=[2,2], strides=[2,2]>((|f16|u8|i8|):IMAGE)
y, y1 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(f32:IMAGE)
AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2], ceil_mode=1, count_include_pad=1>(f32:IMAGE)
Global(|Average|Max|Lp|)Pool(f32(|:IMAGE|[8,2048,7,7]|))
t, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(f32:IMAGE) y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(t, i)
"""

CONVOLUTIONS = """
Conv<pads=[1,1,1,1], strides=(|[1,1]|[2,2]|)>(f32[1,64,56,56], const f32[64,64,3,3], const f32[64])
Conv(f32:IMAGE, const f32(|[64,64,1,1]|[1,64,1,1]|[3,64,3,3]|[1,64,3,3]|[8,64,3,3]|))
Conv(f32[1,3,224,224], const f32(|[32,3,3,3]|[3,3,3,3]|[8,3,1,1]|[1,3,5,5]|))
Conv(f32[1,1,512,512], const f32(|[1,1,3,3]|[1,1,7,7]|[2,1,3,3]|[16,1,3,3]|))
Conv<strides=[2,2], pads=[3,3,3,3]>(f32[1,3,224,224], const f32[64,3,7,7])
Conv<strides=[16,16]>(f32[1,3,224,224], const f32[192,3,16,16])
Conv<dilations=[4,4]>(f32[1,64,56,56], const f32[64,64,3,3])
Conv<group=64>(f32:IMAGE, const f32(|[64,1,3,3]|[64,1,7,7]|[128,1,3,3]|[512,1,3,3]|))
Conv<group=64, strides=[2,2], pads=[1,1,1,1]>(f32:IMAGE, const f32(|[64,1,3,3]|[128,1,3,3]|))
Conv<group=3>(f32:PHOTO, const f32(|[3,1,5,5]|[3,1,1,11]|[6,1,3,3]|))
Conv<group=32>(f32:IMAGE, const f32(|[64,2,3,3]|[32,2,3,3]|[64,2,1,1]|))
Conv<group=16, pads=[1,1,1,1]>(f32:IMAGE, const f32[64,4,3,3])
Conv<group=8>(f32:IMAGE, const f32(|[64,8,3,3]|[64,8,1,1]|))
Conv<group=4>(f32[1,64,56,56], const f32[64,16,3,3])
Conv(f32[1,64,2000], const f32(|[64,64,3]|[64,64,11]|[1,64,7]|))
Conv<strides=[5]>(f32[1,1,48000], const f32[64,1,10])
Conv(f32[1,1,48000], const f32[1,1,101])
Conv<group=256>(f32[1,256,1000], const f32[256,1,(|4|31|)])
Conv(f32[1,16,16,32,32], const f32[16,16,3,3,3])
Conv<group=16>(f32[1,16,16,32,32], const f32[16,1,3,3,3])
Conv(f32[256,8,8,8], const f32[16,8,3,3])
Conv(f32[1,64,32,32], f32[64,64,3,3])
Conv(f16[1,64,56,56], const f16[64,64,3,3])
ms.FusedConv<activation="Relu">(f32[1,64,56,56], const f32[64,64,3,3], const f32[64])
ConvTranspose<strides=[2,2]>(f32[1,64,48,48], const f32(|[64,32,2,2]|[64,32,3,3]|[64,32,4,4]|[64,3,4,4]|[64,1,2,2]|))
ConvTranspose(f32[1,64,48,48], const f32[64,32,3,3])
ConvTranspose<strides=[2,2], group=64>(f32[1,64,48,48], const f32[64,1,4,4])
ConvTranspose<strides=[8]>(f32[1,128,500], const f32[128,64,16])
ConvTranspose<strides=[256]>(f32[1,514,100], const f32[514,1,1024])
ConvTranspose<strides=[2,2,2]>(f32[1,32,16,16,16], const f32[32,16,2,2,2])
DeformConv(f32[1,32,34,34], const f32[32,32,3,3], f32[1,18,32,32])
@27 y, y1 = CausalConvWithState(f32[1,512,512], const f32[512,1,4], const f32[512], f32[1,512,3])
Col2Im(f32[1,144,3844], i64=[64,64], i64=[3,3])
"""

PRODUCTS = """
MatMul((|f16|f32|f64|)[256,512], (|const ||)T[512,512])
MatMul((|f32|f64|)[(|1|4|),1024], (|const ||)T[1024,1024])
MatMul((|f32|f64|i32|i64|)[128,256], T[256,256])
MatMul((|f32|f64|)[1024,1024], T(|[1024]|[1024,4]|))
MatMul((|f32|f64|)[3,65536], T[65536,3])
MatMul((|f32|f64|)[65536,3], T[3,3])
MatMul((|f32|f64|)[8192,4,4], T[8192,4,4])
MatMul(f32[512,16,16], f32[512,16,16])
MatMul(f32[4096,1,64], f32[4096,64,1])
MatMul(f32:HEADS, f32[4,12,64,128])
MatMul(f32[512,1], f32[1,1024])
MatMul(f32:FLAT, f32:FLAT)
Gemm<(|transA=1|transB=1|alpha=0.5, beta=2.0|)>(f32[384,384], f32[384,384], f32[384])
Gemm<transB=1>((|f32|f64|)[(|1|128|),1024], const T[512,1024], const T[512])
ms.FusedGemm<activation="Relu">(f32[256,512], const f32[512,512], const f32[512])
ms.(|Fused|Transpose|)MatMul<transB=1, alpha=0.125>(f32:HEADS, f32:HEADS)
Einsum<equation="(|bhid,bhjd->bhij|bhid,bhid->bhi|bhid,bhid->bhid|bhid,bhie->bhde|)">(f32:HEADS, f32:HEADS)
Einsum<equation="(|ij->ji|ij->i|ij->j|)">(f32:PLANE)
Einsum<equation="bii->bi">(f32[256,64,64])
Einsum<equation="i,j->ij">(f32[512], f32[1024])
Einsum<equation="bchw,bkc->bkhw">(f32:IMAGE, f32[1,16,64])
Einsum<equation="ij,jk,kl->il">((|f32|f64|)[256,256], T[256,256], T[256,16])
Det(f32(|[16384,3,3]|[8,128,128]|))
"""

ATTENTION = """
@23 Attention(||<is_causal=1>|)(f32:HEADS, f32:HEADS, f32:HEADS)
@23 Attention(f32[1,16,1,64], f32[1,4,2048,64], f32[1,4,2048,64], b8[1,2048])
ms.Attention<num_heads=4>(f32[2,128,256], const f32[256,768]~-0.1..0.1, const f32[768])
ms.MultiHeadAttention<num_heads=12>(f32:TOKENS, f32:TOKENS, f32:TOKENS)
y, y1, y2 = ms.GroupQueryAttention<num_heads=8, kv_num_heads=2>(f32[1,256,512], f32[1,256,128], f32[1,256,128], , ,
  i32=[255], i32=256)
y, y1, y2 = ms.GroupQueryAttention<num_heads=8, kv_num_heads=2>(f32[1,1,512], f32[1,1,128], f32[1,1,128],
  f32[1,2,2047,64], f32[1,2,2047,64], i32=[2047], i32=2048)
@23 RotaryEmbedding<interleaved=(|0|1|)>(f32:HEADS, const f32[128,32], const f32[128,32], i64[4,128]~0..128)
ms.RotaryEmbedding<interleaved=(|0|1|)>(f32:HEADS, i64[4,128]~0..128, const f32[128,32], const f32[128,32])
@27 y, y1 = LinearAttention<q_num_heads=4, kv_num_heads=4, update_rule="linear">(f32[1,128,256], f32[1,128,256],
  f32[1,128,256])
@24 TensorScatter(f32[1,8,1024,64], f32[1,8,16,64], i64=[100])
"""

QUANTISED = """
QuantizeLinear(f32:PLANE, f32=0.02, (|u8|i8|i16|)=3)
QuantizeLinear<axis=1>(f32:IMAGE, const f32[64]~0.01..0.03, const i8[64]~-3..3)
DequantizeLinear((|u8|i8|i16|):PLANE, f32=0.02, T=3)
DequantizeLinear(i32:PLANE, f32=0.02)
DequantizeLinear<axis=1>(i8:IMAGE, const f32[64]~0.01..0.03, const i8[64]~-3..3)
DequantizeLinear<axis=1, block_size=32>(i8:PLANE, const f32[512,32]~0.01..0.03)
ms.QuantizeLinear(f32:PLANE, f32=0.02, u8=3)
ms.DequantizeLinear(u8:PLANE, f32=0.02, u8=3)
y, y1, y2 = DynamicQuantizeLinear(f32:PLANE)
MatMulInteger(u8[(|1|256|),1024], (|const ||)i8[1024,1024]~-60..60, u8=3)
MatMulInteger((|u8|i8|)[256,512], const T[512,512]~0..60, T=3, T=2)
QLinearMatMul((|u8|i8|)[256,512], f32=0.02, T=3, const i8[512,512]~-60..60, f32=0.01, i8=0, f32=0.5, T=9)
ms.QGemm<transB=1>(u8[256,512], f32=0.02, u8=3, const i8[512,512]~-60..60, f32=0.01, i8=0, const i32[512], f32=0.5,
  u8=128)
ms.DynamicQuantizeMatMul(f32[256,512], const i8[512,512]~-60..60, f32=0.01)
ms.MatMulIntegerToFloat(u8[256,512], const i8[512,512]~-60..60, f32=0.02, f32=0.01, u8=3)
ms.MatMulNBits<K=1024, N=1024, bits=4, block_size=32(||, accuracy_level=4|)>(f32[(|1|64|),1024],
  const u8[1024,32,16]~0..256, const f32[1024,32]~0.01..0.03)
ms.GatherBlockQuantized<block_size=32>(const u8[2048,256], i64[1024]~0..2048, const f32[2048,16]~0.01..0.03)
ConvInteger(u8[1,64,56,56], const u8[64,64,3,3]~0..60, u8=3, u8=2)
QLinearConv((|u8|i8|)[1,64,56,56], f32=0.02, T=3, const i8(|[64,64,3,3]|[256,64,1,1]|)~-60..60, f32=0.01, i8=0,
  f32=0.5, T=9)
QLinearConv<strides=[2,2]>(u8[1,3,224,224], f32=0.02, u8=3, const i8[32,3,3,3]~-60..60, f32=0.01, i8=0, f32=0.1, u8=9)
QLinearConv<group=64, pads=[1,1,1,1]>((|u8|i8|):IMAGE, f32=0.02, T=3, const i8[64,1,3,3]~-60..60, f32=0.01, i8=0,
  f32=0.1, T=9)
ms.QLinearConv<channels_last=1>(u8[1,56,56,64], f32=0.02, u8=3, const i8[64,64,3,3]~-60..60, f32=0.01, i8=0, f32=0.5,
  u8=9)
ms.QLinear(|Add|Mul|)(u8:IMAGE, f32=0.02, u8=3, u8(|:IMAGE|[64,1,1]|), f32=0.01, u8=5, f32=0.04, u8=9)
ms.QLinear(|Sigmoid|LeakyRelu|GlobalAveragePool|)(u8:IMAGE, f32=0.02, u8=100, f32=0.01, u8=9)
ms.QLinearAveragePool<kernel_shape=[3,3], strides=[2,2]>(u8:IMAGE, f32=0.02, u8=100, f32=0.01, u8=9)
ms.QLinearSoftmax<axis=-1, opset=13>(u8:PLANE, f32=0.05, u8=100, f32=0.00390625, u8=0)
ms.QLinearConcat<axis=1>(f32=0.03, u8=9, u8:IMAGE, f32=0.02, u8=3, u8:IMAGE, f32=0.01, u8=5)
ms.QLinearWhere(b8:PLANE, u8:PLANE, f32=0.02, u8=3, u8:PLANE, f32=0.01, u8=5, f32=0.03, u8=9)
"""

COPIES = """
(|Identity|Flatten|Squeeze|Dropout|)(f32:IMAGE)
(|Reshape|Unsqueeze|)(f32:IMAGE, i64=[-1])
ms.ExpandDims(f32:PLANE, i32=0)
Transpose((|u8|f16|f32|i64|)(|:PLANE|:TALL|))
Transpose<perm=[0,2,3,1]>((|u8|f32|)(|:IMAGE|:PHOTO|))
Transpose<perm=[0,3,1,2]>((|u8|f32|)(|[1,96,96,64]|[1,480,640,3]|))
Transpose<perm=(|[0,2,1,3]|[0,1,3,2]|[3,2,1,0]|)>(f32:HEADS)
Transpose<perm=[0,2,1]>(f32[32768,4,4])
Concat<axis=0>((|u8|f32|i64|):PLANE, T:PLANE)
Concat<axis=1>((|u8|f32|i64|):PLANE, T:PLANE)
Concat<axis=1>(f32[131072,(|1|2|)], f32[131072,T], f32[131072,T])
y, y1 = Split<axis=(|0|1|), num_outputs=2>(f32(|:PLANE|:TALL|))
Slice((|u8|f32|):PLANE, i64=[1], i64=[1000], i64=[(|0|1|)], i64=[(|1|2|)])
Slice(f32:PLANE, i64=[-1], i64=[-9999], i64=[(|0|1|)], i64=[-1])
Slice(f32:TALL, i64=[1], i64=[3], i64=[1])
Expand(f32(|[1]|[1024]|[512,1]|), i64=[512,1024])
Expand((|b8|f32|i64|)[131072,1], i64=[131072,4])
Tile(f32[256,256], i64=(|[8,1]|[1,8]|[3,3]|))
Tile(f32[65536,2], i64=[1,4])
Pad<mode="(|constant|reflect|edge|wrap|)">((|u8|f32|):IMAGE, i64=[0,0,2,2,0,0,2,2])
Pad<mode="(|constant|reflect|)">(f32[1,480,640,3], i64=[0,2,2,0,0,2,2,0])
Pad(f32:TALL, i64=[0,0,0,1])
CenterCropPad(f32[480,640,3], i64=[400,700,3])
DepthToSpace<blocksize=(|2|4|), mode="(|DCR|CRD|)">(f32:IMAGE)
SpaceToDepth<blocksize=2>(f32(|:IMAGE|:PHOTO|))
Trilu<upper=(|0|1|)>((|b8|f32|i64|):PLANE)
ms.Trilu(f32:PLANE)
ReverseSequence(f32[128,32,128], i64[32]~1..129)
"""

INDEXING = """
Gather(const f32[4096,(|4|64|768|)], i64[2048]~0..4096)
Gather((|u8|f32|i64|)[1024], i64:PLANE~0..1024)
Gather<axis=1>((|u8|f32|):PLANE, (|i32|i64|)[512]~0..1024)
Gather<axis=1>(f32:TALL, (|i64=2|i64=[2,1,0]|))
Gather<axis=1>(f32:IMAGE, i64[64]~0..64)
GatherElements<axis=(|0|1|)>((|u8|f32|i64|):PLANE, i64:PLANE~0..512)
GatherElements<axis=1>(f32:TALL, i64[131072,1]~0..4)
(||ms.|)GatherND(f32:PLANE, i64(|[131072,2]|[512,1]|)~0..512)
GatherND<batch_dims=1>(f32[32,512,32], i64[32,256,1]~0..512)
ScatterElements<axis=(|0|1|), reduction="(|none|add|max|)">(f32:PLANE, i64:PLANE~0..512, f32:PLANE)
ScatterElements<reduction="add">(i64[1024], i64:FLAT~0..1024, i64:FLAT)
@10 Scatter<axis=1>(f32:PLANE, i64[512,64]~0..1024, f32[512,64])
ScatterND<reduction="(|none|add|)">(f32:PLANE, i64[131072,2]~0..512, f32[131072])
ScatterND<reduction="(|none|add|)">(f32:PLANE, i64[256,1]~0..512, f32[256,1024])
OneHot(i64[(|512|4096|)]~0..128, i64=(|128|1000|), f32=[0,1])
Compress<axis=0>(f32[512,1024], b8[512])
Compress<axis=0>(f32:TALL, b8[131072])
Compress(f32:FLAT, b8:FLAT)
NonZero((|b8:PLANE|b8:FLAT|f32:PLANE|i64:PLANE~0..2|))
y, y1 = TopK<axis=(|0|1|)>(f32:PLANE, i64=[(|1|10|256|)])
y, y1 = TopK((|f32|i64|)[1,128000], i64=[(|50|5000|)])
y, y1 = TopK(f32[32768,8], i64=[2])
y, y1, y2, y3 = Unique<sorted=(|0|1|)>((|f32[32768]|i64[131072]|))
y, y1, y2, y3 = Unique<axis=0>(i64[8192,3]~0..10)
NonMaxSuppression(f32[1,4000,4]~0..100, f32[1,(|1|20|),4000]~0..1, i64=[100], f32=[0.5], f32=[0.3])
TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0, ngram_counts=[0,4],
  ngram_indexes=[0,1,2,3,4,5], pool_int64s=[1,2,3,4,5,6,7,8]>(i64[256,256]~0..10)
"""

SAMPLING = """
Resize<mode="(|nearest|linear|cubic|)">(f32[1,32,64,64], , f32=[1,1,2,2])
Resize<mode="(|nearest|linear|cubic|)">(f32:PHOTO, , , i64=[1,3,224,224])
Resize<mode="(|nearest|linear|)">(u8:PHOTO, , , i64=[1,3,(|224,224|720,960|)])
Resize<mode="(|nearest|linear|)">((|u8|f32|)[1,480,640,3], , , i64=[1,224,224,3])
Resize<mode="(|linear|cubic|)", antialias=1>(f32:PHOTO, , , i64=[1,3,224,224])
Resize<mode="linear", coordinate_transformation_mode="align_corners">(f32[1,21,32,32], , , i64=[1,21,256,256])
Resize<mode="(|nearest|linear|)">(f32[1,8,16,32,32], , f32=[1,1,2,2,2])
Resize<mode="(|nearest|linear|)">(f32[1,64,2000], , f32=[1,1,4])
@9 Upsample<mode="(|nearest|linear|)">(f32[1,32,64,64], f32=[1,1,2,2])
GridSample<mode="(|nearest|linear|cubic|)">(f32(|[1,32,64,64]|[1,3,256,256]|), f32[1,128,128,2]~-1..1)
GridSample(f32[1,4,32,32,32], f32[1,32,32,32,3]~-1..1)
ms.GridSample(f32[1,32,64,64], f32[1,64,64,2]~-1..1)
AffineGrid(f32[4,2,3], i64=[4,3,256,256])
RoiAlign<output_height=7, output_width=7, sampling_ratio=(|0|2|), coordinate_transformation_mode="output_half_pixel">(
  f32:IMAGE, f32[100,4]~0..96, i64[100]~0..1)
RoiAlign<output_height=7, output_width=7, sampling_ratio=2, mode="max">(f32:IMAGE, f32[100,4]~0..96, i64[100]~0..1)
"""

SIGNAL = """
DFT(f32[(|256,512|256,400|64,1009|1,65536|),(|1|2|)])
DFT<(|onesided=1|inverse=1|)>(f32[256,512,1])
DFT(f64[256,512,2])
STFT(f32[1,80000,1], i64=160, const f32[(|400|512|)]~0..1)
(|Hann|Hamming|Blackman|)Window(i64[]~65536..65537)
MelWeightMatrix(i64[]~128..129, i64=4096, i64=16000, f32=0, f32=8000)
"""

GENERATORS = """
s = Shape(f32:PLANE) t = Mul(s, i64[1]~1..2) y = ConstantOfShape(t)
s = Size(f32:PLANE) y = Range(i64[]~0..1, s, i64=1)
(||ms.|)Range(f32[]~1..1, f32=500000, f32=1)
t = Constant<value_float=2.0>() y = Mul(f32:PLANE, t)
EyeLike(f32:PLANE)
Random(|Normal|Uniform|)<shape=[512,1024]>()
Random(|Normal|Uniform|)Like(f32:PLANE)
Bernoulli(f32:PLANE~0..1)
Multinomial<sample_size=(|1|256|)>(f32[64,4096])
y, y1 = Dropout(f32:PLANE, f32=0.5, b8=1)
"""

CLASSICAL = """
ml.TreeEnsembleRegressor<n_targets=1, trees(target,(|100,6|1000,3|10,10|),1)>(f32[(|1|16|1000|),32])
y, y1 = ml.TreeEnsembleClassifier<classlabels_int64s=count(10), trees(class,100,6,10)>(f32[(|1|1000|),32])
ml.TreeEnsemble<n_targets=1, tree_roots=[0], nodes_featureids=[3], nodes_modes=uint8[1] {0}, nodes_splits=float[1] {0},
  nodes_truenodeids=[0], nodes_trueleafs=[1], nodes_falsenodeids=[1], nodes_falseleafs=[1], leaf_targetids=[0,0],
  leaf_weights=float[2] {1,2}>(f32[16384,32])
y, y1 = ml.LinearClassifier<classlabels_ints=count(10), coefficients=floats(320), intercepts=floats(10),
  post_transform="(|NONE|LOGISTIC|SOFTMAX|)">(f32[4096,32])
ml.LinearRegressor<coefficients=floats(32), intercepts=floats(1)>(f32[16384,32])
y, y1 = ml.SVMClassifier<classlabels_ints=count(3), kernel_type="RBF", kernel_params=[0.03,0.0,3.0], rho=floats(3),
  vectors_per_class=[100,100,100], support_vectors=floats(9600), coefficients=floats(600)
  (||, prob_a=floats(3), prob_b=floats(3)|)>(f32[1000,32])
ml.SVMRegressor<kernel_type="(|RBF|LINEAR|POLY|)", kernel_params=[0.03,0.0,3.0], n_supports=300, rho=floats(1),
  support_vectors=floats(9600), coefficients=floats(300)>(f32[1000,32])
ml.Scaler<offset=floats(32), scale=floats(32)>(f32[16384,32])
ml.Normalizer<norm="(|MAX|L1|L2|)">(f32[16384,32])
ml.Binarizer(f32:PLANE)
ml.Imputer<imputed_value_floats=floats(32), replaced_value_float=0.0>(f32[16384,32])
ml.OneHotEncoder<cats_int64s=count(30)>(i64[16384]~0..40)
ml.LabelEncoder<keys_int64s=count(100), values_floats=floats(100)>(i64:FLAT~0..120)
t = ml.CategoryMapper<cats_int64s=[1,2], cats_strings=["a","b"]>(i64[32768]~0..4)
  y = ml.CategoryMapper<cats_int64s=[7,8], cats_strings=["b","a"]>(t)
ml.ArrayFeatureExtractor(f32[16384,32], i64=[3,1,30,7])
ml.FeatureVectorizer<inputdimensions=[32,4]>(f32[16384,32], f32[16384,4])
ml.ZipMap<classlabels_int64s=count(10)>(f32[1000,10])
"""

# Operators that ONNX has dropped, and those of ONNX Runtime that few models have.
RARE = """
@9 (|Affine|ParametricSoftplus|ScaledTanh|)<alpha=0.5, beta=2.0>(f32:PLANE)
@9 Scale<scale=2.0>(f32:PLANE)
@9 ImageScaler<scale=2.0, bias=floats(3)>(f32:PHOTO)
@9 Crop<border=[1,2,3,4]>(f32:IMAGE)
@9 DynamicSlice(f32:PLANE, i64=[1], i64=[1000], i64=[1])
r = Mul(f32[100,5]~0..1, f32=[0,40,40,95,95]) y = MaxRoiPool<pooled_shape=[7,7]>(f32:IMAGE, r)
s = SplitToSequence(f32:PLANE, i64=8) t = SequenceMap<body=b (float[?,?] p) => (float[?,?] q) { q = Tanh(p) }>(s)
  y = ConcatFromSequence<axis=0>(t)
ms.CDist<metric="(|sqeuclidean|euclidean|)">(f32[512,64], const f32[1000,64])
ms.ConvTransposeWithDynamicPads<strides=[2,2]>(f32[1,64,48,48], const f32[64,32,4,4], i64=[1,1,1,1])
ms.CropAndResize(f32:IMAGE, f32[100,4]~0..1, i32[100]~0..1, i32=[7,7])
ms.Inverse(f64[64,16,16])
y, y1 = ms.CausalConvWithState(f32[1,512,512], const f32[512,1,4], const f32[512], f32[1,512,3])
y, y1 = ms.LinearAttention<q_num_heads=4, kv_num_heads=4, update_rule="linear">(f32[1,128,256], f32[1,128,256],
  f32[1,128,256])
ms.MatMulBnb4<K=1024, N=1024, block_size=64, quant_type=(|0|1|)>(f32[(|1|64|),1024], const u8[524288]~0..256,
  const f32[16384]~0.01..0.03)
ms.MatMulInteger16(i16[256,512], const i16[512,512])
ms.NhwcMaxPool<kernel_shape=[3,3], strides=[2,2]>(u8[1,96,96,64])
ms.Pad(f32:IMAGE, i64=[0,0,2,2,0,0,2,2])
ms.QAttention<num_heads=12>(u8:TOKENS, const i8[768,2304]~-60..60, const f32[2304], f32=0.002, f32=0.002, ,
  u8=100, i8=0)
y, y1 = ms.QEmbedLayerNormalization(i32[4,128]~0..1000, i32[4,128]~0..2, const u8[1000,768], const u8[128,768],
  const u8[2,768], const u8[768], const u8[768], , f32=0.01, f32=0.01, f32=0.01, f32=0.01, f32=0.01, u8=9, u8=9, u8=9,
  u8=9, u8=9)
ms.UnfoldTensor<dim=1, size=16, step=8>(f32:PLANE)
y, y1, y2 = ms.Unique(f32[32768])
"""

RECURRENT = """
LSTM<hidden_size=32>(f32[500,1,32], const f32[1,128,32]~-0.2..0.2, const f32[1,128,32]~-0.2..0.2)
LSTM<hidden_size=256>(f32[50,(|1|16|),128], const f32[1,1024,128]~-0.1..0.1, const f32[1,1024,256]~-0.1..0.1)
LSTM<hidden_size=128, direction="bidirectional">(f32[100,4,64], const f32[2,512,64]~-0.1..0.1,
  const f32[2,512,128]~-0.1..0.1, const f32[2,1024], i32[4]~50..101)
ms.DynamicQuantizeLSTM<hidden_size=256>(f32[50,1,128], const i8[1,128,1024], const i8[1,256,1024], const f32[1,2048],
  , , , , f32=[0.001], i8=[0], f32=[0.001], i8=[0])
GRU<hidden_size=32>(f32[500,1,32], const f32[1,96,32]~-0.2..0.2, const f32[1,96,32]~-0.2..0.2)
GRU<hidden_size=256, linear_before_reset=(|0|1|)>(f32[50,(|1|16|),128], const f32[1,768,128]~-0.1..0.1,
  const f32[1,768,256]~-0.1..0.1)
RNN<hidden_size=128>(f32[200,(|1|16|),64], const f32[1,128,64]~-0.1..0.1, const f32[1,128,128]~-0.1..0.1)
"""

CONTROL = """
x = Identity(f32:PLANE) y = If<then_branch=a () => (p) { p = Relu(x) }, else_branch=b () => (q) { q = Neg(x) }>(b8[])
y = Loop<body=b (int64 i, bool c, float[?] s) => (bool d, float[?] t) { d = Identity(c) t = Tanh(s) }>(
  i64[]~200..201, b8=1, f32[(|16|4096|)])
y, y1 = Loop<body=b (int64 i, bool c, float[?] s) => (bool d, float[?] t, float[?] u) { d = Identity(c) t = Tanh(s)
  u = Neg(s) }>(i64[]~200..201, b8=1, f32[1024])
y, y1 = Scan<num_scan_inputs=1, body=b (float[?] s, float[?] r) => (float[?] t, float[?] u) { t = Add(s, r)
  u = Neg(t) }>(f32[1024], f32:PLANE)
s = SplitToSequence<axis=(|0|1|)>(f32[64,64,128]) y = ConcatFromSequence<axis=2>(s)
s = SequenceConstruct(f32:PLANE, f32:PLANE) y = SequenceAt(s, i64[]~0..2) y1 = SequenceLength(s)
e = SequenceEmpty() s = SequenceInsert(e, f32:PLANE) t = SequenceInsert(s, f32:PLANE) u = SequenceErase(t, i64=0)
  y = ConcatFromSequence<axis=0, new_axis=1>(u)
o = Optional(f32:PLANE) y = OptionalGetElement(o) y1 = OptionalHasElement(o)
"""

TABLES = [FUNCTIONS, ARITHMETIC, CASTS, REDUCTIONS, NORMALISATIONS, POOLING, CONVOLUTIONS, PRODUCTS, ATTENTION]
TABLES += [QUANTISED, COPIES, INDEXING, SAMPLING, SIGNAL, GENERATORS, RECURRENT, CONTROL, CLASSICAL, RARE]
CASES = [case for table in TABLES for case in expand(table)]
