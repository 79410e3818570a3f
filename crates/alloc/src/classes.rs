//! Size classes: the sizes of the blocks that a pool hands out.

/// Blocks up to this size share a page with others of their class, where the device allows that.
const LARGEST_SHARED: usize = 32 << 10;
/// The size that a shared page aims for.
const PAGE_TARGET: usize = 64 << 10;
/// The classes per doubling among blocks that share a page. They are few, since each class in use holds a page.
const SHARED_STEPS: usize = 4;
/// The classes per doubling among larger blocks. They are about 3% apart, since padding there is large in bytes.
const DEDICATED_STEPS: usize = 32;

/// A size class: one size of block, and how many such blocks share a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    /// The size of each block.
    pub bytes: usize,
    /// How many blocks one page holds, from 1 to 64.
    pub slots: u32,
}

impl Class {
    /// The size of one page, which is what the driver is asked for.
    pub fn page_bytes(self) -> usize {
        self.bytes * self.slots as usize
    }
}

/// A rising list of block sizes.
#[derive(Clone, Debug)]
pub struct SizeClasses {
    classes: Vec<Class>,
    /// For each number of bits, how many classes have a size of fewer. It narrows a search to one doubling.
    shorter: Vec<usize>,
}

#[inline]
fn bits(bytes: usize) -> usize {
    (usize::BITS - bytes.leading_zeros()) as usize
}

impl SizeClasses {
    /// The classes for a device whose offsets must be multiples of `alignment` (a power of two) and whose
    /// allocations stop at `largest`. The last class is exactly `largest`. Unless the device `shares_pages`, each
    /// block is a page.
    pub fn for_device(alignment: usize, largest: usize, shares_pages: bool) -> Self {
        let mut classes = Vec::new();
        let mut bytes = alignment;
        while bytes < largest {
            let shared = shares_pages && bytes <= LARGEST_SHARED;
            let slots = if shared { (PAGE_TARGET.min(largest) / bytes).clamp(1, 64) } else { 1 };
            classes.push(Class { bytes, slots: slots as u32 });
            let steps = if bytes < LARGEST_SHARED { SHARED_STEPS } else { DEDICATED_STEPS };
            bytes = bytes.saturating_add(((1 << bytes.ilog2()) / steps).max(alignment));
        }
        classes.push(Class { bytes: largest, slots: 1 });
        Self::from_list(classes)
    }

    /// Sorts the given classes, which may repeat a size.
    pub fn from_list(mut classes: Vec<Class>) -> Self {
        classes.sort_by_key(|class| class.bytes);
        let shorter =
            (0..=bits(usize::MAX) + 1).map(|count| classes.partition_point(|class| bits(class.bytes) < count));
        Self { shorter: shorter.collect(), classes }
    }

    /// The index of the first class that holds `bytes`, or `None` if even the last is too small.
    #[inline]
    pub fn first_fit(&self, bytes: usize) -> Option<usize> {
        let (start, end) = (self.shorter[bits(bytes)], self.shorter[bits(bytes) + 1]);
        let index = start + self.classes[start..end].partition_point(|class| class.bytes < bytes);
        (index < self.classes.len()).then_some(index)
    }

    /// Every class, smallest first.
    #[inline]
    pub fn all(&self) -> &[Class] {
        &self.classes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_takes_the_first_class_that_fits() {
        let sizes = [64, 128, 128, 128, 512];
        let classes = SizeClasses::from_list(sizes.map(|bytes| Class { bytes, slots: 1 }).to_vec());
        for bytes in 0..600 {
            assert_eq!(classes.first_fit(bytes), sizes.iter().position(|&size| size >= bytes), "{bytes} bytes");
        }
    }

    #[test]
    fn classes_follow_the_limits_of_the_device() {
        for (alignment, largest) in [(64, usize::MAX), (256, (1 << 31) + 5), (128, 1000), (4096, 100)] {
            let classes = SizeClasses::for_device(alignment, largest, true);
            let (last, others) = classes.all().split_last().unwrap();
            assert_eq!(last.bytes, largest);
            assert!(others.iter().all(|class| class.bytes % alignment == 0 && class.page_bytes() <= largest));
        }
    }

    #[test]
    fn large_classes_are_about_three_percent_apart() {
        let classes = SizeClasses::for_device(64, 1 << 40, true);
        for pair in classes.all().windows(2).filter(|pair| pair[0].bytes >= LARGEST_SHARED) {
            assert!(pair[1].bytes - pair[0].bytes <= pair[0].bytes / 32);
        }
    }
}
