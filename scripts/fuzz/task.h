/* A fuzzer's input is 16 bytes that choose the size, the view, the operations and the style, and
 * then an image. */
#include "../../shardkit/imaging/kernel/gpu.h"
#include <assert.h>

enum { CHOICES = 16, OPERATIONS = 3 };

int use_simd;

static Axis choose_axis(const uint8_t *choices, int side) {
    Axis axis = {.start = choices[0] % side, .scaled = 1 + choices[1], .size = 1 + choices[2] % 70};
    axis.length = 1 + choices[3] % (side - axis.start);
    if (choices[4] & 1)
        axis.scaled = axis.length;
    axis.shift = choices[5] % (axis.scaled + axis.size - 1) - (axis.size - 1);
    return axis;
}

/* Each place in the program reads the choices in another rotation. */
static Operation choose_operation(const uint8_t *choices, int place, const View *view) {
    uint8_t data[CHOICES];
    for (int i = 0; i < CHOICES; i++)
        data[i] = choices[(i + 7 * place) % CHOICES];
    Operation made = {.code = data[15] / FORMAT_COUNT % OP_COUNT, .amount = data[2] / 2};
    Box box = {data[3] % view->x.size, data[9] % view->y.size, view->x.size, view->y.size};
    if (made.code <= OP_SHARPNESS)
        made.factor = data[2] / 100.0f;
    if (made.code == OP_BLUR)
        made.blur = (Blur){data[3] & 1, 1 + data[4] % 3, data[5] / 2, data[8] / 255.0f, 0.5f};
    if (made.code == OP_PAD)
        made.pad = (Pad){box, data[4] % EDGE_COUNT};
    if (made.code == OP_ERASE)
        made.erase = (Erase){box, data[4], {1, 2, 3}, {1, 0, 9}};
    if (made.code == OP_WARP) {
        made.warp = (Warp){1 << data[2] % 3,        {0},
                           (int8_t)data[3] * 999,   (int8_t)data[4] * 999,
                           (int8_t)data[5] * 999,   (int8_t)data[8] * 999,
                           (int8_t)data[9] * 20011, (int8_t)data[10] * 20011};
    }
    assert(operation_fits(&made, view->x.size, view->y.size));
    return made;
}

/* A job of one task and one output, which lacks only its memory. The checksum is right, whatever
 * the damage. */
static Job choose_job(const uint8_t *data, size_t size, Task *task, Output *output) {
    static const int64_t place = 0;
    static uint8_t memory[sizeof(Program) + OPERATIONS * sizeof(Operation)] ALIGNED(8);
    size -= CHOICES;
    *task = (Task){.size = size, .image_size = size, .width = 1 + data[0], .height = 1 + data[1]};
    task->codec = data[CHOICES] == 0x89 ? CODEC_PNG : CODEC_JPEG;
    task->checksum = checksum(data + CHOICES, size);

    Program *program = (Program *)memory;
    program->view = (View){choose_axis(data + 2, task->width), choose_axis(data + 8, task->height),
                           data[14] & 1};
    assert(view_fits(&program->view, task->width, task->height));
    program->filter = data[14] / 2 % FILTERS;
    for (int i = 0; i < OPERATIONS; i++)
        program->operations[i] = choose_operation(data, i, &program->view);

    *output = (Output){.programs = memory,
                       .length = OPERATIONS,
                       .places = &place,
                       .format = data[15] % FORMAT_COUNT};
    output->style.item_size = (int[]){1, 4, 2, 2}[output->format];
    for (int channel = 0; channel < 3; channel++)
        output->style.scale[channel] = 1;
    return (Job){
        .bytes = data + CHOICES, .tasks = task, .count = 1, .outputs = output, .output_count = 1};
}

static size_t output_size(const Output *output) {
    const View *view = &program_at(output, 0)->view;
    return 3 * view->x.size * view->y.size * output->style.item_size;
}
