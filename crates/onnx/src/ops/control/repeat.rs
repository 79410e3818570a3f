//! A loop in the program whose state is items of any kind.

use tenstow_compiler::{Builder, Iteration, Tensor};
use tenstow_core::{Result, bail};
use tenstow_ir::dim::Dim;

use super::forms::Forms;
use crate::lower::item::Item;
use crate::lower::walk::Walk;

/// The most iterations for which a loop over sequences is unrolled, so that they stay lists.
pub(super) const MAX_UNROLLED: i64 = 256;

/// The outputs of one iteration of a loop's body.
pub(super) struct BodyOutputs {
    /// A size that is 1 if the loop goes on, and otherwise 0.
    pub proceeds: Dim,
    pub state: Vec<Item>,
    /// This iteration's row of each scan output.
    pub rows: Vec<Tensor>,
}

pub(super) enum Repeated {
    Done {
        state: Vec<Item>,
        stacks: Vec<Tensor>,
    },
    /// No loop was added, because an iteration changes the rank or the kind of the state. That iteration's `rows` serve
    /// only for their types and shapes.
    ChangesForm {
        rows: Vec<Tensor>,
    },
}

/// Lowers an iteration from its number and its state.
type Body<'a, 'm> = dyn Fn(&mut Walk<'m>, &mut Builder<'_>, &Tensor, Vec<Item>) -> Result<BodyOutputs> + 'a;

/// Runs `body` on `initial` and then on its own results, at most `trips` times, and only while it `proceeds`.
pub(super) fn repeat<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    initial: &[Item],
    [trips, proceeds]: [&Dim; 2],
    body: &Body<'_, 'm>,
) -> Result<Repeated> {
    let start = builder.now();
    let Some(mut forms) = Forms::of(builder, initial, start, false) else {
        walk.tensors(builder, initial)?;
        bail!(Unsupported, "its state must be tensors, sequences or optional values");
    };
    // The state is taken to keep its forms, until an attempt shows that it needs more general ones.
    loop {
        let (first, mut instead) = (forms.flatten(&walk.sizes, builder, initial)?, None);
        let made = builder.repeat_with_sizes(&first, trips, proceeds, |builder, number, state| {
            if instead.is_none() {
                let BodyOutputs { proceeds, state, rows } = body(walk, builder, number, forms.unflatten(state))?;
                match Forms::of(builder, &state, start, false).and_then(|after| forms.join(&after, builder)) {
                    Some(joined) if forms.flatten_like(&joined) => {
                        let state = forms.flatten(&walk.sizes, builder, &state)?;
                        return Ok((Iteration { state: state.tensors, rows, proceeds }, state.sizes));
                    }
                    joined => instead = Some(joined.ok_or(rows)),
                }
            }
            bail!(Unsupported, "its state needs another form")
        });
        match instead {
            Some(Ok(joined)) => forms = joined,
            Some(Err(rows)) => return Ok(Repeated::ChangesForm { rows }),
            None => return made.map(|(state, stacks)| Repeated::Done { state: forms.unflatten(state), stacks }),
        }
    }
}
