/* What a JPEG's header says, in the terms of the GPU's kernels. */
#include "gpu.h"

static void copy_code(HuffmanCode *code, const JHUFF_TBL *table) {
    int count = 0;
    for (int length = 1; length <= 16; length++)
        count += code->counts[length - 1] = table->bits[length];
    memcpy(code->values, table->huffval, count);
}

void read_codes(Header *header, Picture *p, Codes codes) {
    for (int i = 0; i < p->component_count; i++) {
        copy_code(&codes[2 * i], header->dc_huff_tbl_ptrs[header->comp_info[i].dc_tbl_no]);
        copy_code(&codes[2 * i + 1], header->ac_huff_tbl_ptrs[header->comp_info[i].ac_tbl_no]);
        if (!i || memcmp(&codes[2 * i], &codes[2 * i - 2], 2 * sizeof *codes))
            p->code_pairs = i + 1;
    }
}

/* libjpeg smooths only what is stretched twofold, and across only if it is over two samples. */
static int smoothing_of(const Component *part, int width) {
    bool across = part->stretch_across == 2 && part->stretch_down <= 2 && width > 4;
    bool down = part->stretch_down == 2 && (across || part->stretch_across == 1);
    return across * SMOOTH_ACROSS | down * SMOOTH_DOWN;
}

bool read_layout(Header *header, Picture *p) {
    bool grey = header->jpeg_color_space == JCS_GRAYSCALE;
    p->is_rgb = header->jpeg_color_space == JCS_RGB;
    if (!grey && !p->is_rgb && header->jpeg_color_space != JCS_YCbCr)
        return false;
    int across = grey ? 1 : header->max_h_samp_factor;
    int down = grey ? 1 : header->max_v_samp_factor;
    p->component_count = header->num_components;
    for (int i = 0; i < p->component_count; i++) {
        Component *part = p->components + i;
        part->across = grey ? 1 : header->comp_info[i].h_samp_factor;
        part->down = grey ? 1 : header->comp_info[i].v_samp_factor;
        if (across % part->across || down % part->down)
            return false;
        part->stretch_across = across / part->across;
        part->stretch_down = down / part->down;
        part->smoothing = smoothing_of(part, p->width);
        part->first_block = p->mcu_blocks;
        for (int n = 0; n < part->across * part->down; n++)
            p->block_components |= i << 2 * p->mcu_blocks++;
    }
    p->mcus_across = divide_up(p->width, BLOCK_SIDE * across);
    p->mcu_count = p->mcus_across * divide_up(p->height, BLOCK_SIDE * down);
    p->segment_mcus = header->restart_interval ? (int)header->restart_interval : p->mcu_count;
    p->mcu_columns = mcus_under(p->columns, p->width, across);
    p->mcu_rows = mcus_under(p->rows, p->height, down);
    p->columns =
        (Span){p->columns.first & -BLOCK_SIDE, (p->columns.end + BLOCK_SIDE - 1) & -BLOCK_SIDE};
    return true;
}
