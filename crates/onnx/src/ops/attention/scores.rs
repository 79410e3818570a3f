//! Scaled dot-product attention: as one primitive, or spelt out where its scores are an output or are `float64`.

use tenstow_compiler::{Arithmetic, AttentionMask, AttentionParams, Formula, QueryOffset, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;

/// The operands of one attention, with the attributes `scale` and `softcap` of its node. Several query heads may share a
/// key head (grouped-query attention), so the heads have two axes here: the key heads, and the `G` heads of a group.
pub(crate) struct Attention {
    /// `[B, H / G, G, L, D]`, which are never half floats.
    queries: Tensor,
    /// `[B, H / G, 1, S, D]`.
    keys: Tensor,
    /// `[B, H / G, 1, S, E]`.
    values: Tensor,
    /// The mask, whose tensors have the five axes of the scores.
    mask: AttentionMask,
    /// Flags for the queries that give zeros.
    zeroed: Option<Tensor>,
}

impl Attention {
    /// `heads` holds the queries, keys and values as `[B, H, L, D]`. The tensors of `mask` broadcast to `[B, H, L, S]`.
    pub fn new(node: &mut Node<'_, '_>, heads: [&Tensor; 3], mask: AttentionMask) -> Result<Self> {
        for dtype in heads.map(Tensor::dtype) {
            ensure!(dtype.is_float(), InvalidModel, "attention is not defined on {dtype}");
        }
        let ([_, keys, values], queries) = (heads, node.graph.widen_half(heads[0])?);
        let [batch, count, length, _] = queries.shape() else { unreachable!("heads have four axes") };
        let (shared, group) = (&keys.shape()[1], count.floor_div(&keys.shape()[1]));
        node.graph.require_equal(count, &(shared * &group), "it has {} query heads, but whole groups make {}")?;
        node.graph.require_shape("the values", &values.remove_axis(3), &keys.shape()[..3])?;
        node.graph.require_equal(&keys.shape()[0], batch, "the keys have a batch of {}, but the queries of {}")?;

        let scores = [batch, count, length, &keys.shape()[2]].map(Dim::clone);
        let bias = mask.bias.as_ref().map(|bias| node.graph.cast(bias, queries.dtype())).transpose()?;
        let mask = AttentionMask { bias, ..mask }.try_map(|part| {
            let whole = node.graph.broadcast_to(part, &scores)?;
            // An axis of size 1 keeps that size, so that nothing is computed along it.
            let is_single = |axis: &usize| part.shape().iter().nth_back(3 - axis).is_none_or(|size| size.is(1));
            let part = (0..4).filter(is_single).fold(whole, |part, axis| part.remove_axis(axis).insert_axis(axis));
            Ok::<_, tenstow_core::Error>(match is_single(&1) {
                true => part.insert_axis(1),
                false => part.split_axis(1, shared, &group),
            })
        })?;
        let (queries, keys, values) =
            (queries.split_axis(1, shared, &group), keys.insert_axis(2), values.insert_axis(2));
        Ok(Self { queries, keys, values, mask, zeroed: None })
    }

    /// Has a query from which every key is hidden give zeros rather than NaN. Only the mask decides which those are, so
    /// NaN in a query that sees a key stays NaN.
    pub fn zero_hidden_rows(&mut self, node: &mut Node<'_, '_>) -> Result<()> {
        let (mask, length, total) = (&self.mask, &self.queries.shape()[3], &self.keys.shape()[3]);
        let is_finite = mask.bias.as_ref().map(|bias| !bias.equals(f64::NEG_INFINITY));
        let flags = is_finite.into_iter().chain(mask.flags.as_ref().map(Formula::from)).reduce(|a, b| a & b);
        let zeroed = match flags.map(|flags| node.graph.eval(flags)).transpose()? {
            None => {
                let (at, end) =
                    (positions(node, mask, length)?, mask.lengths.as_ref().map_or(total.into(), Formula::from));
                let first = mask.before.map_or(0.into(), |before| (&at - reach(before)).at_least(0));
                !first.below(mask.after.map_or(end.clone(), |after| (at + (reach(after) + 1)).at_most(&end)))
            }
            // Flags that differ between heads are the model's own tensor, and a search is the quickest way through that.
            Some(flags) if !mask.has_band() && mask.lengths.is_none() && !Dim::product(&flags.shape()[1..3]).is(1) => {
                !node.graph.reduce(Reduction::Max, &flags, &[4])?
            }
            // Attention to values of 1 tells whether a query sees any key, and needs no tensor for the mask.
            Some(flags) => {
                let rows = if mask.has_band() { length } else { &flags.shape()[3] }.clone();
                let [queries, keys] =
                    [rows, total.clone()].map(|rows| node.graph.full(DType::F32, 1.0, &[rows, Dim::ONE]));
                let mask = AttentionMask { bias: None, flags: Some(flags), ..mask.clone() };
                let (params, keys) = (AttentionParams { zero_nan_rows: true, mask, ..Default::default() }, keys?);
                node.graph.attention([&queries?, &keys, &keys], params)?.equals(0)
            }
        };
        self.zeroed = Some(node.graph.eval(zeroed)?);
        Ok(())
    }

    /// The result `[B, H, L, E]`, never as half floats. If `joins_heads`, it lies in memory as `[B, L, H, E]`.
    pub fn result(self, node: &mut Node<'_, '_>, joins_heads: bool) -> Result<Tensor> {
        if self.queries.dtype() == DType::F64 {
            return Ok(self.spell_out(node)?.0);
        }
        let depth = &self.queries.shape()[4];
        let (queries, scale) = match (node.float("scale", 0.0), depth.fixed()) {
            (0.0, Some(depth)) => (self.queries.clone(), 1.0 / (depth.max(1) as f64).sqrt()),
            (0.0, None) => (node.graph.eval(&self.queries / Formula::from(depth).apply(Unary::Sqrt))?, 1.0),
            (scale, _) => (self.queries.clone(), scale),
        };
        let params = AttentionParams {
            scale: scale as f32,
            softcap: node.float("softcap", 0.0).max(0.0) as f32,
            zero_nan_rows: false,
            mask: self.mask.clone(),
            inner_axes: if joins_heads { 2 } else { 0 },
        };
        let result = node.graph.attention([&queries, &self.keys, &self.values], params)?;
        self.with_zeros(node, &result).and_then(|result| ungrouped(node, &result))
    }

    /// The result, and the scores `[B, H, L, S]` after each stage: the scale, `softcap`, the mask and the softmax.
    pub fn spell_out(self, node: &mut Node<'_, '_>) -> Result<(Tensor, [Tensor; 4])> {
        let [keys, values] = [&self.keys, &self.values].map(|rows| node.graph.cast(rows, self.queries.dtype()));
        let plain = node.graph.matmul(&self.queries, &keys?.move_axis(4, 3))?;
        let plain = node.graph.eval(match node.float("scale", 0.0) {
            0.0 => plain / Formula::from(&self.queries.shape()[4]).apply(Unary::Sqrt),
            scale => plain * scale,
        })?;
        let capped = match node.float("softcap", 0.0) {
            cap if cap > 0.0 => node.graph.eval((&plain / cap).apply(Unary::Tanh) * cap)?,
            _ => plain.clone(),
        };
        let masked = match as_bias(node, &self.mask, &plain.shape()[3], &plain.shape()[4])? {
            Some(bias) => node.graph.eval(&capped + bias.to(capped.dtype()))?,
            None => capped.clone(),
        };
        let weights = node.graph.softmax(&masked, 4, false)?;
        let result = node.graph.matmul(&weights, &values?)?;
        let [result, weights] = [result, weights].map(|rows| self.with_zeros(node, &rows));
        let [result, plain, capped, masked, weights] =
            [result?, plain, capped, masked, weights?].map(|rows| ungrouped(node, &rows));
        Ok((result?, [plain?, capped?, masked?, weights?]))
    }

    fn with_zeros(&self, node: &mut Node<'_, '_>, rows: &Tensor) -> Result<Tensor> {
        self.zeroed.as_ref().map_or(Ok(rows.clone()), |zeroed| node.graph.eval(zeroed.choose(0, rows)))
    }
}

/// `x` with one axis for its heads instead of two.
fn ungrouped(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    let [batch, shared, group, rows, columns] = x.shape() else { unreachable!("groups of heads have five axes") };
    node.graph.reshape(x, &[batch, &(shared * group), rows, columns].map(Dim::clone))
}

/// The position of each of `length` queries among the keys, as `[.., L, 1]`.
fn positions(node: &mut Node<'_, '_>, mask: &AttentionMask, length: &Dim) -> Result<Formula> {
    let index = node.graph.iota(length)?.insert_axis(1);
    Ok(match &mask.offset {
        QueryOffset::Size(offset) => index + offset,
        QueryOffset::Each(offsets) => offsets + index,
    })
}

/// One side of a band, as a number that can be added to a position without overflow.
fn reach(side: usize) -> i64 {
    (side as u64).min(1 << 61) as i64
}

/// The whole of a mask for `length` queries and `total` keys as numbers to add to the scores, unless it changes none.
pub(crate) fn as_bias(
    node: &mut Node<'_, '_>,
    mask: &AttentionMask,
    length: &Dim,
    total: &Dim,
) -> Result<Option<Formula>> {
    let key = node.graph.iota(total)?;
    let ahead = &key - positions(node, mask, length)?;
    let conditions = [
        mask.flags.as_ref().map(Formula::from),
        mask.lengths.as_ref().map(|lengths| key.below(lengths)),
        mask.before.map(|before| !ahead.below(-reach(before))),
        mask.after.map(|after| !ahead.above(reach(after))),
    ];
    let (bias, fill) = (mask.bias.as_ref().map(Formula::from), f64::from(mask.fill));
    Ok(match (conditions.into_iter().flatten().reduce(|a, b| a & b), bias) {
        (None, bias) => bias,
        (Some(is_seen), None) => Some(is_seen.choose(0, fill).to(DType::F32)),
        (Some(is_seen), Some(bias)) if mask.replaces => Some(is_seen.choose(bias, fill)),
        (Some(is_seen), Some(bias)) => Some(is_seen.choose(&bias, &bias + fill)),
    })
}
