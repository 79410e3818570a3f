//! Builds a kernel's text and its arguments together, so that the two cannot disagree.

use std::fmt::{Display, Write};

use tenstow_core::memory::MemoryRange;
use tenstow_core::primitive::RandomStream;
use tenstow_core::{DType, Layout, Memory, Operand};

use super::compiler::{Argument, Grid};
use super::expressions::{Stored, stored};

/// Index spaces have room for this many axes even if they need fewer, so that shapes share one text.
const USUAL_AXES: usize = 4;

/// The position that stands for the scratch among the operands.
const SCRATCH: usize = usize::MAX;

/// The bytes of the widest load.
const WIDE_BYTES: usize = 16;

/// A parameter of a kernel that takes an operand.
struct Parameter {
    name: String,
    /// The operand's position in the launch, or [`SCRATCH`].
    operand: usize,
    /// The C type of a buffer's elements, or `None` for an image.
    element: Option<&'static str>,
    written: bool,
}

/// One call of a kernel: its source, its arguments and its work-items.
#[derive(Default)]
pub struct KernelCall {
    parameters: Vec<Parameter>,
    /// The declarations of the fields of `Args`, which a kernel reads as `p.name`.
    fields: String,
    /// The value of each field of `Args`.
    values: Vec<i32>,
    /// The macros and functions that come before the kernel.
    definitions: String,
    pub body: &'static str,
    /// The number of work-items, if the body takes any work-group that they are dealt out to.
    items: Option<usize>,
    work_groups: usize,
    /// The size of a work-group, which is a power of two. Zero leaves it to the back end.
    pub work_group_size: usize,
    /// Whether the body is written for that size alone.
    pub needs_its_work_group: bool,
    resident_items: usize,
    /// The operands that are read by wide loads if they start at an aligned address.
    wide: Vec<usize>,
    /// Whether the kernel can report a bad index, for which it takes `report` and `step`.
    pub reports: bool,
    /// The stream whose next draw the kernel also takes, as `key_low` and `key_high`.
    pub stream: Option<RandomStream>,
    /// How often the kernel is called, if that varies. It then also takes the number of each call, as `round_number`.
    pub rounds: Option<usize>,
    pub scratch_bytes: usize,
    /// If all that the call does is copy: the position of each of the two operands, and the byte where its view starts.
    pub copies: Option<[(usize, usize); 2]>,
}

impl KernelCall {
    pub fn new(body: &'static str) -> Self {
        Self { body, ..Self::default() }
    }

    /// Launches at least `count` work-items. The body must do nothing in work-items from `p.items` on.
    pub fn items(mut self, count: usize) -> Self {
        self.int("items", count);
        Self { items: Some(count), ..self }
    }

    /// Launches exactly `count` work-groups, of `size` if the device allows that and otherwise smaller.
    pub fn work_groups(self, count: usize, size: usize) -> Self {
        Self { work_groups: count, work_group_size: size, ..self }
    }

    /// Launches exactly `count` work-groups of exactly `size`, for a body whose tiles rest on that size.
    pub fn tiles(self, count: usize, size: usize) -> Self {
        Self { needs_its_work_group: true, ..self.work_groups(count, size) }
    }

    /// Says that a compute unit need hold no more than `count` work-items at once, which leaves each more registers.
    pub fn resident_items(&mut self, count: usize) {
        self.resident_items = count;
    }

    pub fn grid(&self, work_group_size: usize) -> Grid {
        let work_groups = self.items.map_or(self.work_groups, |items| items.div_ceil(work_group_size));
        Grid { work_groups, work_group_size }
    }

    /// Adds `p.name`. A value that doesn't fit belongs to an axis that is never walked, and wraps.
    pub fn int(&mut self, name: impl Display, value: impl TryInto<i128>) {
        let _ = write!(self.fields, " int {name};");
        self.values.push(value.try_into().unwrap_or(0) as i32);
    }

    pub fn ints<const N: usize>(&mut self, names: [&str; N], values: [impl TryInto<i128>; N]) {
        names.into_iter().zip(values).for_each(|(name, value)| self.int(name, value));
    }

    /// Adds `p.name`, and what `DIVIDE(number, p.name)` needs to divide by it with a multiplication and a shift.
    pub fn divisor(&mut self, name: impl Display, value: usize) {
        let divisor = value.clamp(1, i32::MAX as usize) as u64;
        let shift = divisor.next_power_of_two().ilog2();
        self.int(&name, value);
        self.int(format_args!("{name}_factor"), (((1 << shift) - divisor) << 32) / divisor + 1);
        self.int(format_args!("{name}_shift"), shift);
    }

    /// Defines `name_IS_WIDE`, which says whether wide loads may read the operand at `position`. That holds where its
    /// layout `allows` them and its memory turns out to be aligned.
    pub fn wide(&mut self, name: &str, position: usize, allows: bool) {
        self.define(format_args!("{name}_IS_WIDE"), if allows { "IS_ALIGNED" } else { "0" });
        self.wide.extend(allows.then_some(position));
    }

    /// Whether the operands that could have wide loads are aligned for them.
    pub fn is_aligned(&self, memory: &Memory<'_>, address: impl Fn(MemoryRange) -> usize) -> bool {
        self.wide.iter().all(|&operand| address(memory.operands[operand]).is_multiple_of(WIDE_BYTES))
    }

    pub fn defines<const N: usize>(&mut self, names: [&str; N], texts: [impl Display; N]) {
        names.into_iter().zip(texts).for_each(|(name, text)| self.define(name, text));
    }

    pub fn define(&mut self, name: impl Display, text: impl Display) {
        let _ = writeln!(self.definitions, "#define {name} {text}");
    }

    pub fn include(&mut self, text: &str) {
        self.definitions.push_str(text);
    }

    /// Adds the buffer `name`, and `HAS_name`. `operand` is its position in the launch.
    pub fn buffer(&mut self, name: &str, operand: usize, element: &'static str, written: bool) {
        self.parameters.push(Parameter { name: name.into(), operand, element: Some(element), written });
        self.define(format_args!("HAS_{name}"), "");
    }

    /// Adds working memory as the buffer `name`. The calls of one launch share it.
    pub fn scratch(&mut self, name: &str, element: &'static str, bytes: usize) {
        self.buffer(name, SCRATCH, element, true);
        self.scratch_bytes = bytes;
    }

    /// Adds a buffer with `name_get(position)` and `name_set(position, value)`, in the type that `dtype` computes in.
    pub fn typed_buffer(&mut self, name: &str, operand: usize, dtype: DType, written: bool) {
        let Stored { element, decode, encode } = stored(dtype);
        self.buffer(name, operand, element, written);
        self.define(format_args!("{name}_get(at)"), format_args!("{decode}({name}[at])"));
        self.define(format_args!("{name}_set(at, value)"), format_args!("{name}[at] = {encode}(value)"));
    }

    pub fn image(&mut self, name: &str, operand: usize, written: bool) {
        self.parameters.push(Parameter { name: name.into(), operand, element: None, written });
    }

    /// Whether the kernel takes this operand of the launch as an image.
    pub fn takes_image(&self, operand: usize) -> bool {
        self.parameters.iter().any(|parameter| parameter.operand == operand && parameter.element.is_none())
    }

    /// Adds an operand whose channels are reached four at a time, be it a buffer or a texture: `name_spot(position)`
    /// finds a pixel, and `name_load(spot, channel, count)` and `name_store(spot, channel, count, value)` reach `count`
    /// channels there, or four. A position counts pixels in a texture, and elements in a buffer.
    pub fn pixels(&mut self, name: &str, position: usize, operand: &Operand, written: bool) {
        let [spot, load, store] = match operand.texture {
            Some(texture) => {
                self.image(name, position, written);
                self.int(format_args!("{name}_across"), texture.pixels_per_row);
                self.int(
                    format_args!("{name}_texels"),
                    if texture.in_panels { 1 } else { texture.channels.div_ceil(4) },
                );
                let (right, down) = if texture.in_panels { ("", " + (channel) / 4") } else { (" + (channel) / 4", "") };
                let texel = format!("{name}, (at).x{right}, (at).y{down}");
                [
                    format!("spot((position) % p.{name}_across * p.{name}_texels, (position) / p.{name}_across)"),
                    // A user's kernel may have left anything in the spare lanes.
                    match texture.channels % 4 {
                        0 => format!("read_texel({texel})"),
                        _ => format!("first_lanes(read_texel({texel}), count)"),
                    },
                    format!("write_texel({texel}, first_lanes(value, count))"),
                ]
            }
            None => {
                self.buffer(name, position, "float", written);
                let start = format!("{name} + (at).x + (channel)");
                [
                    "spot(position, 0)".into(),
                    format!("load_lanes({start}, 1, count)"),
                    format!("store_lanes({start}, count, value)"),
                ]
            }
        };
        self.define(format_args!("{name}_spot(position)"), spot);
        self.define(format_args!("{name}_load(at, channel, count)"), load);
        self.define(format_args!("{name}_store(at, channel, count, value)"), store);
    }

    /// Adds `locate_name(&p, index, at)`, which sets `at[v]` to the position in view `v` of the element that comes
    /// `index`-th in row-major order. The views have one shape.
    pub fn space(&mut self, name: &str, views: &mut [Layout]) {
        Layout::merge_axes(views, 0);
        let rank = views[0].rank();
        self.int(format_args!("{name}_rank"), rank);
        let mut text = format!("FUNCTION void locate_{name}(const Args *p, int index, int *at) {{\n    int along;\n");
        for (view, layout) in views.iter().enumerate() {
            self.int(format_args!("{name}_start{view}"), layout.offset);
            let _ = writeln!(text, "    at[{view}] = p->{name}_start{view};");
        }
        for level in 0..rank.max(USUAL_AXES) {
            let (axis, size) = (rank.checked_sub(level + 1), format!("p->{name}_size{level}"));
            self.divisor(&size[3..], axis.map_or(1, |axis| views[0].shape[axis]));
            let _ = writeln!(
                text,
                "    along = index;\n    if (p->{name}_rank > {}) {{ index = DIVIDE(index, {size}); along -= index * {size}; }}",
                level + 1
            );
            for (view, layout) in views.iter().enumerate() {
                self.int(format_args!("{name}_step{level}_{view}"), axis.map_or(0, |axis| layout.strides[axis]));
                let _ = writeln!(text, "    at[{view}] += along * p->{name}_step{level}_{view};");
            }
            let _ = writeln!(text, "    if (p->{name}_rank <= {}) return;", level + 1);
        }
        self.include(&(text + "}\n"));
    }

    /// Whether the call would change nothing, since its input has been left where its output is.
    pub fn copies_onto_itself(&self, memory: &Memory<'_>) -> bool {
        let place = |(operand, start): (usize, usize)| {
            (memory.operands[operand].handle, memory.operands[operand].offset + start)
        };
        // Views overlap in no other way, so it is enough that their first elements are one.
        self.copies.is_some_and(|[from, to]| place(from) == place(to))
    }

    /// The kernel's whole text, except for the driver's preamble.
    pub fn source(&self, work_group_size: usize, is_aligned: bool) -> String {
        let (mut signature, mut pointers) = (String::new(), String::new());
        let report =
            self.reports.then(|| Parameter { name: "report".into(), operand: 0, element: Some("u32"), written: true });
        for Parameter { name, element, written, .. } in self.parameters.iter().chain(&report) {
            let Some(element) = element else {
                let _ = write!(signature, "{} {name}, ", if *written { "WRITE_IMAGE" } else { "READ_IMAGE" });
                continue;
            };
            let space = if *written { "GLOBAL" } else { "GLOBAL const" };
            let _ = write!(signature, "{space} u8 *{name}_memory, Offset {name}_start, ");
            let _ =
                writeln!(pointers, "{space} {element} *{name} = ({space} {element} *)({name}_memory + {name}_start);");
        }
        let step = if self.reports { "u32 step, " } else { "" };
        let round = if self.rounds.is_some() { "u32 round_number, " } else { "" };
        let key = if self.stream.is_some() { "u32 key_low, u32 key_high, " } else { "" };
        let (common, Self { fields, definitions, body, .. }) = (include_str!("source/common.cl"), self);
        let (is_aligned, resident) = (u8::from(is_aligned), self.resident_items / work_group_size);
        format!(
            "#define WORK_GROUP_SIZE {work_group_size}\n#define RESIDENT_WORK_GROUPS {resident}\n#define IS_ALIGNED {is_aligned}\n{common}\ntypedef struct {{{fields} }} Args;\n{definitions}\nKERNEL void run({signature}{step}{round}{key}Args p) {{\n{pointers}{body}}}\n"
        )
    }

    /// The arguments for the signature that [`source`](Self::source) writes. `key` is the draw from the random stream.
    pub fn arguments<'a>(&'a self, memory: &'a Memory<'_>, round: &'a u32, key: Option<&'a u64>) -> Vec<Argument<'a>> {
        let operand = |parameter: &Parameter| match parameter.element {
            Some(_) if parameter.operand == SCRATCH => Argument::Buffer(memory.scratch),
            Some(_) => Argument::Buffer(memory.operands[parameter.operand]),
            None => Argument::Image(memory.operands[parameter.operand]),
        };
        let report = [Argument::Buffer(memory.report), Argument::Plain(bytemuck::bytes_of(&memory.step))];
        let operands = self.parameters.iter().map(operand).chain(report.into_iter().filter(|_| self.reports));
        let round = self.rounds.map(|_| bytemuck::bytes_of(round));
        let key = key.into_iter().flat_map(|key| bytemuck::bytes_of(key).chunks(4));
        let values = round.into_iter().chain(key).chain([bytemuck::cast_slice(&self.values)]);
        operands.chain(values.map(Argument::Plain)).collect()
    }
}

/// Whether every row of `view` is whole pieces of `count` adjacent elements, which start at multiples of `count`.
pub fn has_aligned_rows(view: &Layout, count: usize) -> bool {
    let mut axes = view.shape.iter().zip(&view.strides).rev();
    let has_pieces = axes.next().is_some_and(|(&size, &stride)| stride == 1 && size > 0 && size.is_multiple_of(count));
    has_pieces
        && view.offset.is_multiple_of(count)
        && axes.all(|(&size, stride)| size == 1 || stride.unsigned_abs().is_multiple_of(count))
}
