/* A plugin for qemu-aarch64 that counts executed instructions. At each sched_yield it writes a line
 * to the file COUNTS_FILE: for every block of code that ran since the last, its address and how
 * many instructions that made. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* Debian does not ship qemu-plugin.h. */
typedef uint64_t Plugin;
void qemu_plugin_register_vcpu_tb_trans_cb(Plugin, void (*)(Plugin, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_syscall_cb(Plugin, void (*)(Plugin, unsigned, int64_t));
size_t qemu_plugin_tb_n_insns(const void *);
uint64_t qemu_plugin_tb_vaddr(const void *);

int qemu_plugin_version = 1; /* that of qemu 6 to 8 */

enum { SCHED_YIELD = 124 };

typedef struct Block {
    uint64_t address, size, runs;
    struct Block *next;
} Block;

static Block *blocks;
static FILE *counts;

static void on_run(unsigned cpu, void *block) {
    ((Block *)block)->runs++;
}

static void on_translation(Plugin plugin, void *code) {
    Block *block = malloc(sizeof *block);
    *block = (Block){qemu_plugin_tb_vaddr(code), qemu_plugin_tb_n_insns(code), 0, blocks};
    qemu_plugin_register_vcpu_tb_exec_cb(code, on_run, 0, blocks = block);
}

static void on_system_call(Plugin plugin, unsigned cpu, int64_t number) {
    if (number != SCHED_YIELD)
        return;
    for (Block *block = blocks; block; block = block->next) {
        if (block->runs)
            fprintf(counts, "%lu %lu ", block->address, block->size * block->runs);
        block->runs = 0;
    }
    fputs("\n", counts);
    fflush(counts);
}

int qemu_plugin_install(Plugin plugin, const void *info, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
    return !(counts = fopen(COUNTS_FILE, "w"));
}
