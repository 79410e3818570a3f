//! The planner for textures that cannot lie over a buffer. Textures whose live ranges don't overlap share an image, and
//! are assigned greedily by size.

use std::cmp::Reverse;

/// A texture's size and its live range, which is from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// The width and the height of the texture.
    pub extent: [usize; 2],
    /// A key for the texel format. Only planes with equal keys can share an image.
    pub format: usize,
    /// The first step that touches the texture.
    pub first: usize,
    /// The last step that touches the texture.
    pub last: usize,
}

/// Returns the index of each plane's image, and the extent of each image. A plane lies in the corner of its image. It
/// joins the image that it enlarges least, unless a new image would cost less.
pub fn share_images(planes: &[Plane]) -> (Vec<usize>, Vec<[usize; 2]>) {
    let area = |[width, height]: [usize; 2]| width.saturating_mul(height);
    let mut order: Vec<usize> = (0..planes.len()).collect();
    order.sort_by_key(|&index| Reverse(area(planes[index].extent)));
    let (mut image_of, mut extents) = (vec![0; planes.len()], Vec::<[usize; 2]>::new());
    let mut planes_in: Vec<Vec<Plane>> = Vec::new();
    for index in order {
        let plane = planes[index];
        let grown = |image: usize| [0, 1].map(|axis| extents[image][axis].max(plane.extent[axis]));
        let growth = |&image: &usize| area(grown(image)) - area(extents[image]);
        let can_share =
            |other: &Plane| other.format == plane.format && (other.last < plane.first || plane.last < other.first);
        let free = (0..extents.len()).filter(|&image| planes_in[image].iter().all(can_share));
        match free.min_by_key(growth).filter(|image| growth(image) <= area(plane.extent)) {
            Some(image) => (image_of[index], extents[image]) = (image, grown(image)),
            None => {
                image_of[index] = extents.len();
                extents.push(plane.extent);
                planes_in.push(Vec::new());
            }
        }
        planes_in[image_of[index]].push(plane);
    }
    (image_of, extents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn planes_share_unless_they_meet_differ_in_format_or_fit_badly() {
        let plane = |extent, format, first| Plane { extent, format, first, last: first + 1 };
        let planes =
            [plane([8, 8], 0, 0), plane([9, 6], 0, 1), plane([7, 7], 0, 2), plane([4, 4], 1, 4), plane([1, 40], 0, 6)];
        assert_eq!(share_images(&planes), (vec![0, 1, 0, 3, 2], vec![[8, 8], [9, 6], [1, 40], [4, 4]]));
    }
}
