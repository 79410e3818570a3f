// The geometry of convolution and pooling, over three spatial axes.

// The first tap of an output pixel: its coordinates, which may be in the padding, and in `w` where its image starts.
typedef int4 Origin;

FUNCTION Origin origin_of(const Args *p, int pixel) {
    int line = DIVIDE(pixel, p->outputs_x), plane = DIVIDE(line, p->outputs_y), image = DIVIDE(plane, p->outputs_z);
    return make_int4((pixel - line * p->outputs_x) * p->stride_x - p->before_x,
                     (line - plane * p->outputs_y) * p->stride_y - p->before_y,
                     (plane - image * p->outputs_z) * p->stride_z - p->before_z, p->x_offset + image * p->image_step);
}

// How far a tap lies from the first, along each axis.
FUNCTION int4 distance_of(const Args *p, int tap) {
    int line = DIVIDE(tap, p->taps_x), plane = IS_VOLUME ? DIVIDE(line, p->taps_y) : 0;
    return make_int4((tap - line * p->taps_x) * p->dilation_x, (line - plane * p->taps_y) * p->dilation_y,
                     plane * p->dilation_z, 0);
}

// The position of a tap's pixel in the input. It is -1 in the padding.
FUNCTION int tap_position(const Args *p, Origin origin, int tap) {
    int4 apart = distance_of(p, tap);
    int x = origin.x + apart.x, y = origin.y + apart.y, z = IS_VOLUME ? origin.z + apart.z : 0;
    if (x < 0 || y < 0 || z < 0 || x >= p->size_x || y >= p->size_y || z >= p->size_z) return -1;
    return origin.w + z * p->step_z + y * p->step_y + x * p->step_x;
}
