/* This bundle takes any size. So every function above takes `size` as a further, first argument: the batch
   and the spatial sizes of the layer's input x, whichever the pass. And each F also has

     F_shape(size, tensor, shape)   the shape in memory of the tensor with that name, or with NULL of F's
                                    first output. Axes that it lacks are 0.

   A size that the layer cannot take is a BAD_ARGUMENT. A weight packed for one size serves all, and those of
   a similar volume best. */

