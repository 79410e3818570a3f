//! What each primitive asks of its operands. The compiler keeps to it; a program from a file has to be held to it.

use super::{
    Activation, Binary, Epilogue, IntegerGemm, MaskInputs, Op, OutputRule, Primitive, Program, Recurrence, Reduction,
    Requantization, Routine, TreeTables, Window, kv_features,
};
use crate::{DType, Launch, Layout, Operand, Packing, Result, Scalar, ensure};

/// The most that a window's size, stride and dilation may be, and its padding.
const WIDEST_WINDOW: usize = 1 << 20;
const WIDEST_PADDING: i64 = 1 << 40;

impl Launch<'_> {
    /// Refuses operands that break the contract of the primitive.
    pub fn check(&self) -> Result<()> {
        let operands = || self.inputs.iter().chain(self.outputs);
        let may_reverse = matches!(self.primitive, Primitive::Copy | Primitive::Cumulative { .. });
        let is_forward = |operand: &Operand| operand.layout.strides.iter().all(|&stride| stride >= 0);
        let is_writable =
            |output: &Operand| obeys(&output.layout, self.primitive.output_rule()) && writes_once(&output.layout);
        let holds = (may_reverse || operands().all(is_forward))
            && (1..=self.primitive.max_outputs()).contains(&self.outputs.len())
            && self.outputs.iter().all(is_writable)
            && self.fits().unwrap_or(false);
        ensure!(holds, InvalidModel, "its operands do not fit the primitive {}", self.primitive.name());
        Ok(())
    }

    fn fits(&self) -> Option<bool> {
        let (output, out) = (self.output(), shape(self.output()));
        let is_f32 = |operand: &Operand| operand.dtype == DType::F32;
        Some(match (self.primitive, self.inputs) {
            (Primitive::Map(program), inputs) => {
                is_typed(program, inputs)? == output.dtype && inputs.iter().all(|input| broadcasts(input, out))
            }
            (Primitive::Copy, [input]) => input.dtype == output.dtype && broadcasts(input, out),
            (Primitive::Dims, []) => {
                matches!(output.dtype, DType::I64 | DType::F64) && self.dims.len() == output.layout.len()
            }
            (Primitive::Iota, []) => output.dtype == DType::I64,
            (Primitive::Random(_), []) => is_f32(output),
            (&Primitive::Reduce { op, axes }, [input]) => {
                let dtype = if matches!(op, Reduction::ArgMax | Reduction::ArgMin) { DType::I64 } else { input.dtype };
                let kept = shape(input).len().checked_sub(axes)?;
                output.dtype == dtype
                    && shape(input)[..kept] == *out
                    && (op != Reduction::LogSumExp || dtype.is_float())
                    && (!op.sums_magnitudes() || is_f32(input))
            }
            (Primitive::Cumulative { op, .. }, [input]) => {
                let is_defined = !op.sums_magnitudes() && (*op != Reduction::LogSumExp || output.dtype.is_float());
                input.dtype == output.dtype && shape(input) == out && !out.is_empty() && is_defined
            }
            (Primitive::Sort { .. }, [input]) => {
                let ((count, batch), (len, input_batch)) = (out.split_last()?, shape(input).split_last()?);
                output.dtype == DType::I64 && batch == input_batch && count <= len
            }
            (&Primitive::Gather { batch_axes }, [table, indices]) => {
                let is_plain = table.packing == Packing::Strided || shape(indices).last() == Some(&1);
                table.dtype == output.dtype && is_plain && picked(table, indices, batch_axes)? == out
            }
            (&Primitive::Scatter { batch_axes, combine }, [table, indices, updates]) => {
                let combines = combine.is_none_or(|op| !op.is_comparison() && op.accepts(output.dtype));
                let is_alike =
                    [table, updates].iter().all(|operand| operand.dtype == output.dtype) && shape(table) == out;
                combines && is_alike && picked(table, indices, batch_axes)? == shape(updates)
            }
            (&Primitive::Blend { largest }, [table, taps @ ..]) => {
                let (axes @ ([_] | [_, _]), []) = taps.as_chunks() else { return None };
                let (batch, results) = out.split_at(out.len().checked_sub(axes.len() + 1)?);
                let has_taps = |([indices, weights], &count): (&[Operand; 2], &usize)| {
                    let is_shaped =
                        shape(indices).split_last().is_some_and(|(_, rest)| rest == [batch, &[count]].concat());
                    is_shaped && shape(indices) == shape(weights) && indices.dtype == DType::I32 && is_f32(weights)
                };
                let is_typed = is_f32(output) && (is_f32(table) || table.dtype == DType::U8 && !largest);
                let has_table = shape(table).len() == out.len() && shape(table).starts_with(batch);
                is_typed && has_table && shape(table).last() == out.last() && axes.iter().zip(results).all(has_taps)
            }
            (&Primitive::MatMul(epilogue, _), [left, right, rest @ ..]) => {
                let is_plain =
                    epilogue == Epilogue::default() && matches!(output.dtype, DType::F64 | DType::I64 | DType::U64);
                let is_typed =
                    left.dtype == output.dtype && (is_plain || is_f32(output)) && is_weight_for(right, output);
                is_typed && multiplies(left, right, 1, out)? && self.after(epilogue, rest)?.is_empty()
            }
            (&Primitive::BlockQuantMatMul(blocks, epilogue), [left, right, rest @ ..]) => {
                let [scales, zeros] = self.after(epilogue, rest)? else { return None };
                let is_coded = matches!((blocks.bits, right.dtype), (2 | 4 | 8, DType::U8) | (8, DType::I8));
                let per_byte = (is_coded && blocks.rows > 0).then(|| blocks.per_byte())?;
                let (count, columns) = (shape(left).last()?.div_ceil(blocks.rows), *out.last()?);
                let zero_rows = count.div_ceil(blocks.zeros_per_element(zeros));
                let is_typed = is_f32(left) && is_f32(output) && is_single_or_half(scales.dtype);
                is_typed
                    && (is_single_or_half(zeros.dtype) || zeros.dtype == right.dtype)
                    && blocks.rows % per_byte == 0
                    && right.packing != Packing::Strided
                    && multiplies(left, right, per_byte, out)?
                    && broadcasts(scales, &[count, columns])
                    && broadcasts(zeros, &[zero_rows, columns])
            }
            (Primitive::IntegerGemm(settings), [left, right, rest @ ..]) => {
                self.fits_integers(settings, left, right, rest)?
            }
            (Primitive::Conv(window, epilogue, _), [input, weights, rest @ ..]) => {
                let is_typed = is_f32(input) && is_f32(output) && is_weight_for(weights, output);
                is_typed && self.convolves(window, input, weights)? && self.after(*epilogue, rest)?.is_empty()
            }
            (Primitive::DepthwiseConv(window, epilogue, bytes), [input, weights, rest @ ..]) => {
                let expected: Vec<_> = window.axes.iter().map(|axis| axis.size).chain([*out.last()?]).collect();
                let has_weights =
                    is_f32(weights) && shape(weights) == expected && obeys(&weights.layout, OutputRule::Dense);
                has_weights && self.pools(window, input, *bytes)? && self.after(*epilogue, rest)?.is_empty()
            }
            (Primitive::Pool(window, _, bytes), [input]) => self.pools(window, input, *bytes)?,
            (Primitive::Softmax { .. }, [input]) => self.has_rows(input),
            (Primitive::Normalize(settings), [input, vectors @ ..]) => {
                let count = usize::from(settings.scale) + usize::from(settings.shift);
                self.has_rows(input) && vectors.len() == count && vectors.iter().all(|operand| is_vector(operand, out))
            }
            (Primitive::Attention { masking, .. }, [queries, keys, values, ..]) => {
                let MaskInputs { bias, flags, offsets, lengths } = masking.inputs(self.inputs.len())?;
                let types = [(bias, DType::F32), (flags, DType::Bool), (offsets, DType::I64), (lengths, DType::I64)];
                let features = |rows: &Operand| kv_features(rows.dtype, *shape(rows).last()?);
                [queries, output].into_iter().all(is_f32)
                    && types.iter().all(|&(input, dtype)| input.is_none_or(|input| self.inputs[input].dtype == dtype))
                    && features(keys).and(features(values)).is_some()
                    && self.dims.len() < 2
                    && [queries, keys, values, output].iter().all(|operand| operand.layout.rank() >= 2)
            }
            (Primitive::KvAppend, [past, new, starts @ ..]) => {
                let ((batch, &[total, width]), (past_batch, &[before, past_width]), (new_batch, &[count, features])) =
                    (out.split_last_chunk()?, shape(past).split_last_chunk()?, shape(new).split_last_chunk()?);
                let has_room = match starts {
                    [] => before + count <= total,
                    [starts] => {
                        starts.dtype == DType::I64
                            && broadcasts(starts, &[batch, &[1, 1]].concat())
                            && before.max(count) <= total
                    }
                    _ => false,
                };
                let has_rows = past_width == width && kv_features(output.dtype, width) == Some(features);
                past.dtype == output.dtype
                    && is_f32(new)
                    && [past_batch, new_batch] == [batch; 2]
                    && has_rows
                    && has_room
            }
            (Primitive::Recurrent(recurrence), inputs) => fits_recurrence(recurrence, inputs, self.outputs)?,
            (&Primitive::Host(routine), inputs) => fits_routine(routine, inputs, self.outputs)?,
            _ => false,
        })
    }

    /// The inputs that follow those of the epilogue, if those fit.
    fn after<'o>(&self, epilogue: Epilogue, mut rest: &'o [Operand]) -> Option<&'o [Operand]> {
        let (out, rule) = (shape(self.output()), self.primitive.output_rule());
        let has_bias = !epilogue.bias || is_vector(rest.split_off_first()?, out);
        let bytes = if let Primitive::IntegerGemm(settings) = self.primitive { settings.residual } else { None };
        let is_residual = |operand: &Operand| {
            let is_typed = bytes.map_or(operand.dtype == DType::F32, |bytes| bytes.suits(operand.dtype));
            is_typed && shape(operand) == out && obeys(&operand.layout, rule)
        };
        let has_residual = !epilogue.residual || is_residual(rest.split_off_first()?);
        let is_defined = !matches!(epilogue.activation, Some(Activation::Unary(op)) if !op.accepts(DType::F32));
        let can_quantize = match self.primitive.output_quantization() {
            Some(_) => {
                epilogue.residual == bytes.is_some() && !matches!(epilogue.activation, Some(Activation::Unary(_)))
            }
            None => bytes.is_none(),
        };
        (has_bias && has_residual && is_defined && can_quantize).then_some(rest)
    }

    fn has_rows(&self, input: &Operand) -> bool {
        let is_alike = [input.dtype, self.output().dtype] == [DType::F32; 2] && shape(input) == shape(self.output());
        is_alike && obeys(&input.layout, OutputRule::AdjacentRows)
    }

    /// Whether the window takes the pixels of the input to those of the output.
    fn slides(&self, window: &Window, input: &Operand) -> Option<bool> {
        let (count, from, to) = (window.axes.len(), shape(input), shape(self.output()));
        let has_ranks =
            (1..=3).contains(&count) && [from.len(), to.len()] == [count + 2; 2] && self.dims.len() == 2 * count;
        has_ranks.then_some(())?;
        let fits = |(index, axis): (usize, &super::WindowAxis)| {
            let padding = [self.dims[index], self.dims[count + index]];
            let is_sane =
                [axis.size, axis.stride, axis.dilation].iter().all(|value| (1..=WIDEST_WINDOW).contains(value))
                    && padding.iter().all(|value| (0..=WIDEST_PADDING).contains(value));
            // The last window may hang over the end, but it starts before that.
            is_sane && to[index + 1] - 1 <= (from[index + 1] + (padding[0] + padding[1]) as usize) / axis.stride
        };
        Some(
            from[0] == to[0]
                && obeys(&input.layout, OutputRule::AdjacentRows)
                && window.axes.iter().enumerate().all(fits),
        )
    }

    fn pools(&self, window: &Window, input: &Operand, bytes: Option<Requantization>) -> Option<bool> {
        let is_typed = match bytes {
            Some(bytes) => bytes.input.suits(input.dtype) && bytes.output.suits(self.output().dtype),
            None => [input.dtype, self.output().dtype] == [DType::F32; 2],
        };
        Some(is_typed && shape(input).last() == shape(self.output()).last() && self.slides(window, input)?)
    }

    fn convolves(&self, window: &Window, input: &Operand, weights: &Operand) -> Option<bool> {
        let [groups, taps @ .., channels, features] = shape(weights) else { return None };
        let has_taps = taps.iter().eq(window.axes.iter().map(|axis| &axis.size));
        let has_channels = [shape(input).last(), shape(self.output()).last()]
            == [Some(&(groups * channels)), Some(&(groups * features))];
        Some(has_taps && has_channels && obeys(&weights.layout, OutputRule::Dense) && self.slides(window, input)?)
    }

    fn fits_integers(&self, settings: &IntegerGemm, left: &Operand, right: &Operand, rest: &[Operand]) -> Option<bool> {
        let [left_zero, right_zero, scales @ ..] = self.after(settings.epilogue, rest)? else { return None };
        let are_bytes = [left, right].iter().all(|operand| matches!(operand.dtype, DType::I8 | DType::U8));
        let has_zeros = [left_zero.dtype, right_zero.dtype] == [left.dtype, right.dtype] && left_zero.layout.len() == 1;
        let dtype = self.output().dtype;
        let has_scales = match scales.len() {
            0 => dtype == DType::I32 && settings.epilogue == Epilogue::default() && settings.output.is_none(),
            1..=IntegerGemm::MAX_SCALES => {
                scales.iter().all(|operand| operand.dtype == DType::F32)
                    && settings.output.map_or(dtype == DType::F32, |output| output.suits(dtype))
            }
            _ => false,
        };
        let has_shapes = match &settings.window {
            Some(window) => self.convolves(window, left, right)?,
            None => multiplies(left, right, 1, shape(self.output()))?,
        };
        Some(are_bytes && has_zeros && has_scales && scales.len() == settings.scales && has_shapes)
    }
}

fn shape(operand: &Operand) -> &[usize] {
    &operand.layout.shape
}

fn broadcasts(operand: &Operand, shape: &[usize]) -> bool {
    operand.layout.broadcast_to(shape).is_ok()
}

fn is_single_or_half(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

fn is_weight_for(weights: &Operand, output: &Operand) -> bool {
    let is_half = output.dtype == DType::F32 && is_single_or_half(weights.dtype) && weights.packing != Packing::Strided;
    weights.dtype == output.dtype || is_half
}

/// Whether the operand is dense `float32`, and as long as the last axis of `out`.
fn is_vector(operand: &Operand, out: &[usize]) -> bool {
    let has_shape = out.last().is_some_and(|&size| shape(operand) == [size]);
    operand.dtype == DType::F32 && has_shape && obeys(&operand.layout, OutputRule::Dense)
}

fn obeys(layout: &Layout, rule: OutputRule) -> bool {
    let has_rows = || layout.shape.last().is_some_and(|&size| size <= 1 || layout.strides[layout.rank() - 1] == 1);
    match rule {
        OutputRule::Any => true,
        OutputRule::AdjacentRows => has_rows() || layout.is_empty(),
        OutputRule::Matrix => {
            let mut rows = [layout.select_axes(0..layout.rank().saturating_sub(1))];
            Layout::merge_axes(&mut rows, 1);
            has_rows() && rows[0].rank() == 1
        }
        OutputRule::Dense => {
            layout.is_empty() || layout.same_elements(&Layout { offset: layout.offset, ..Layout::dense(&layout.shape) })
        }
    }
}

/// Whether no two elements of the view are one, so that threads may share them out.
fn writes_once(layout: &Layout) -> bool {
    let mut sorted = [layout.clone()];
    Layout::sort_axes(&mut sorted);
    let mut axes = sorted[0].shape.iter().zip(&sorted[0].strides).rev().filter(|&(&size, _)| size > 1);
    let reach = |below: usize, (&size, stride): (&usize, &isize)| {
        (stride.unsigned_abs() > below).then(|| below + (size - 1) * stride.unsigned_abs())
    };
    layout.is_empty() || axes.try_fold(0, reach).is_some()
}

/// Whether `[.., M, K]` times `[.., K / per_row, N]` gives `out`.
fn multiplies(left: &Operand, right: &Operand, per_row: usize, out: &[usize]) -> Option<bool> {
    let ((_, [rows, depth]), (_, [right_rows, columns])) =
        (shape(left).split_last_chunk()?, shape(right).split_last_chunk()?);
    Some(*out.last_chunk()? == [*rows, *columns] && depth.div_ceil(per_row) == *right_rows)
}

/// The shape of the slices that `indices` address in `table`.
fn picked(table: &Operand, indices: &Operand, batch_axes: usize) -> Option<Vec<usize>> {
    let (&tuple, outer) = shape(indices).split_last().filter(|_| matches!(indices.dtype, DType::I64 | DType::I32))?;
    let shares_batch = outer.get(..batch_axes)?.iter().zip(shape(table)).all(|(count, size)| count <= size);
    Some([outer, shape(table).get(batch_axes.checked_add(tuple)?..).filter(|_| shares_batch)?].concat())
}

/// The type of the program's result, if each step has the types that it needs.
fn is_typed(program: &Program, inputs: &[Operand]) -> Option<DType> {
    for (index, step) in program.steps.iter().enumerate() {
        let of = |argument: usize| Some(program.steps[..index].get(argument)?.dtype);
        let result = |op: Binary, dtype| if op.is_comparison() { DType::Bool } else { dtype };
        let fits = match step.op {
            Op::Input(input) => inputs.get(input)?.dtype == step.dtype,
            Op::Constant(value) => matches!(value, Scalar::Float(_)) == step.dtype.is_float(),
            Op::Cast(a) => of(a).is_some(),
            Op::Unary(op, a) => of(a)? == step.dtype && op.accepts(step.dtype),
            Op::Binary(op, a, b) => of(a)? == of(b)? && op.accepts(of(a)?) && result(op, of(a)?) == step.dtype,
            Op::Select(condition, a, b) => [of(condition)?, of(a)?, of(b)?] == [DType::Bool, step.dtype, step.dtype],
        };
        (fits && index < Program::MAX_STEPS).then_some(())?;
    }
    Some(program.steps.last()?.dtype)
}

fn fits_recurrence(recurrence: &Recurrence, inputs: &[Operand], outputs: &[Operand]) -> Option<bool> {
    let (cell, optional) = (recurrence.cell, recurrence.inputs());
    let &[steps, directions @ (1 | 2), batch, hidden] = shape(outputs.first()?) else { return None };
    let has_counts = [inputs.len(), outputs.len(), recurrence.backwards.len(), recurrence.functions.len()]
        == [optional.count, 1 + cell.states(), directions, cell.functions()];
    has_counts.then_some(())?;
    let is = |operand: &Operand, dtype, axes: &[usize]| operand.dtype == dtype && shape(operand) == axes;
    let has_rows = |operand: &Operand, axes: &[usize]| {
        is(operand, DType::F32, axes) && obeys(&operand.layout, OutputRule::AdjacentRows)
    };
    let mut states = inputs[Recurrence::FIRST_STATE..][..cell.states()].iter().chain(&outputs[1..]);
    Some(
        outputs[0].dtype == DType::F32
            && has_rows(&inputs[0], &[steps, directions, batch, hidden.checked_mul(cell.gates())?])
            && is_single_or_half(inputs[1].dtype)
            && shape(&inputs[1]) == [directions, cell.gates(), hidden, hidden]
            && states.all(|state| is(state, DType::F32, &[directions, batch, hidden]))
            && optional.vectors.is_none_or(|input| has_rows(&inputs[input], &[directions, cell.vectors() * hidden]))
            && optional.lengths.is_none_or(|input| is(&inputs[input], DType::I32, &[batch])),
    )
}

fn fits_routine(routine: Routine, inputs: &[Operand], outputs: &[Operand]) -> Option<bool> {
    let output = outputs.first()?;
    let (out, are_single) = (shape(output), inputs.iter().all(|input| input.dtype == DType::F32));
    let with = |batch: &[usize], axes: &[usize]| [batch, axes].concat();
    Some(match (routine, inputs) {
        (Routine::Reinterpret, [input]) => {
            input.dtype.size() == output.dtype.size() && output.dtype != DType::Bool && shape(input) == out
        }
        (Routine::Determinant, [input]) => {
            let size = *shape(input).last()?;
            [input.dtype, output.dtype] == [DType::F64; 2] && shape(input) == with(out, &[size, size])
        }
        (Routine::Dequantize(format), [input]) => {
            let ((&values, batch), block) = (out.split_last()?, format.block());
            [input.dtype, output.dtype] == [DType::U8, DType::F32]
                && values == block.values
                && shape(input) == with(batch, &[block.bytes])
        }
        (Routine::Fourier, [input]) => {
            let ((batch, &[terms, 2]), (input_batch, &[length, 1 | 2])) =
                (out.split_last_chunk()?, shape(input).split_last_chunk()?)
            else {
                return None;
            };
            input.dtype == output.dtype
                && matches!(input.dtype, DType::F32 | DType::F64)
                && batch == input_batch
                && terms <= length
        }
        (Routine::Trees(op), [features, scores, tables @ ..]) => {
            let is_table = |(table, words): (&Operand, usize)| {
                table.dtype == DType::U32
                    && matches!(*shape(table), [_, row] if row == words)
                    && obeys(&table.layout, OutputRule::Dense)
            };
            matches!(op, Reduction::Sum | Reduction::Min | Reduction::Max)
                && matches!(output.dtype, DType::F32 | DType::F64)
                && [features.dtype, scores.dtype] == [output.dtype; 2]
                && matches!((shape(features), out), ([rows, (1..)], [scored, _]) if rows == scored)
                && obeys(&features.layout, OutputRule::AdjacentRows)
                && shape(scores) == out
                && tables.len() == 3
                && tables.iter().zip(TreeTables::row_words(output.dtype)).all(is_table)
                && !tables[0].layout.is_empty()
        }
        (Routine::CouplePairs, [pairs]) => {
            let &[rows, classes @ (2..)] = out else { return None };
            are_single && output.dtype == DType::F32 && shape(pairs) == [rows, classes.checked_mul(classes - 1)? / 2]
        }
        (Routine::SuppressOverlaps, [boxes, scores, thresholds]) => {
            let has_shapes =
                shape(boxes) == with(shape(scores), &[4]) && shape(scores).split_last()?.1 == out.split_last()?.1;
            are_single && output.dtype == DType::I64 && has_shapes && shape(thresholds) == [2]
        }
        (Routine::LinearAttention, [queries, keys, values, state, decays, rates @ ..]) => {
            let ((batch, &[steps, group, depth]), width) = (shape(queries).split_last_chunk()?, *out.last()?);
            let expected =
                [(keys, [steps, depth]), (values, [steps, width]), (state, [depth, width]), (decays, [steps, depth])];
            let has_shapes = expected.iter().all(|(input, axes)| shape(input) == with(batch, axes));
            let has_outputs = match outputs {
                [_, last_state] => out == with(batch, &[steps, group, width]) && shape(last_state) == shape(state),
                _ => out == with(batch, &[steps * group + depth, width]),
            };
            are_single
                && outputs.iter().all(|output| output.dtype == DType::F32)
                && has_shapes
                && has_outputs
                && rates.len() < 2
                && rates.iter().all(|operand| shape(operand) == with(batch, &[steps]))
        }
        _ => false,
    })
}
