/* From a picture's bits to the coefficients of its kept blocks, a piece for each thread.
 *
 * Only a segment's start is known to be the start of an MCU. A long segment is still shared among
 * threads, because a decoder that starts at a wrong place soon falls into step with the right one:
 *
 *   scout    starts well before a piece, and guesses where its first MCU is
 *   rescout  goes on from each guess until it lands on a later one, which is nearly always the next
 *   chain    follows those routes from the segment's start, which proves the guesses that it meets
 *
 * The worst case is pure noise at quality 100, whose blocks have no ends to fall into step at. If
 * no guess is right for a whole megabyte, the CPU decodes the picture.
 */
#include "huffman.h"

/* A prime: the data of a plain area repeats, and its scouts must not all make the same mistake. */
#ifndef PIECE_BITS /* the fuzzer makes them small, so that small files are split too */
#define PIECE_BITS 2053
#endif

enum {
    RUN_UP_BITS = PIECE_BITS,
    LONGEST_UNSPLIT_BITS = 3 * PIECE_BITS,
    LANDING = 16, /* a route's last waypoint. One thread decodes whatever lies past the others */
    LONGEST_ROUTE = 4096, /* pieces; it bounds the time that a file can take */
    ANY_MCU = 0x7FFFFFFF,
};

/* A cursor at a piece's first MCU, which counts MCUs and DC values from the start of its route. */
typedef struct ALIGNED(16) {
    uint32_t position; /* NOWHERE if anything before it is irregular */
    int32_t mcu;
    uint16_t dc[MAX_CHANNELS];
    uint16_t pieces; /* since the start of its route */
} Waypoint;

#define NOWHERE 0xFFFFFFFFu

/* Each piece has the route that starts at its guess, and the *origin* of the proven route that
 * crosses it. */
enum { ORIGIN = LANDING + 1, WAYPOINTS };

INLINE Waypoint *waypoint_of(const Work *work, int piece, int number) {
    return SCRATCH(Waypoint, picture->routes) + number * work->picture->piece_count + piece;
}

INLINE Waypoint waypoint_at(Cursor at, int pieces) {
    Waypoint made = {at.irregular ? NOWHERE : at.position,
                     at.mcu,
                     {(uint16_t)at.dc, (uint16_t)at.second_dc, (uint16_t)at.third_dc},
                     (uint16_t)pieces};
    return made;
}

INLINE Cursor cursor_at(uint32_t position, int mcu) {
    Cursor made = {position, mcu, 0, 0, 0, false};
    return made;
}

/* An origin's position is 0 or NOWHERE. */
INLINE Cursor cursor_along(Waypoint origin, Waypoint point) {
    Cursor made = {
        origin.position | point.position,     origin.mcu + point.mcu,
        (uint32_t)origin.dc[0] + point.dc[0], (uint32_t)origin.dc[1] + point.dc[1],
        (uint32_t)origin.dc[2] + point.dc[2], (origin.position | point.position) == NOWHERE};
    return made;
}

/* A piece has the MCUs that start from its border up to the next piece's. */
INLINE uint32_t border_of(const Piece *piece) {
    return piece->segment_start + piece->number * PIECE_BITS;
}

INLINE Cursor skip_to(const Work *work, Cursor at, uint32_t border) {
    at.position +=
        warm_cache(work, at.position, border + PIECE_BITS / 2); /* it ends its last MCU */
    return read_mcus(work, at, border, ANY_MCU, false);
}

INLINE int scout_items(const Picture *p) {
    return p->is_split * p->piece_count;
}

INLINE void scout(const Work *work, int item) {
    const Piece *piece = UPLOADED(Piece, picture->pieces) + item;
    uint32_t border = border_of(piece);
    uint32_t run_up = MIN(border - piece->segment_start, RUN_UP_BITS);
    uint32_t guess = skip_to(work, cursor_at(border - run_up, 0), border).position;
    *waypoint_of(work, item, 0) = waypoint_at(cursor_at(guess, 0), 0);
}

INLINE int rescout_items(const Picture *p) {
    return scout_items(p);
}

INLINE void rescout(const Work *work, int item) {
    const Piece *piece = UPLOADED(Piece, picture->pieces) + item;
    Cursor at = cursor_at(waypoint_of(work, item, 0)->position, 0);
    int pieces = 1;
    for (; piece->number + pieces < piece->siblings;
         pieces++) { /* the last takes whatever the others leave */
        uint32_t guess = waypoint_of(work, item + pieces, 0)->position;
        at = skip_to(work, at, border_of(piece) + pieces * PIECE_BITS);
        at.irregular |= pieces == LONGEST_ROUTE;
        if (at.position == guess || at.irregular)
            break;
        if (pieces < LANDING)
            *waypoint_of(work, item, pieces) = waypoint_at(at, pieces);
    }
    *waypoint_of(work, item, LANDING) = waypoint_at(at, pieces);
}

enum { LANDINGS_AT_ONCE = 8 };

INLINE int chain_items(const Picture *p) {
    return scout_items(p);
}

INLINE void chain(const Work *work, int item) {
    const Piece *piece = UPLOADED(Piece, picture->pieces) + item;
    if (piece->number > 0)
        return;
    const int count = piece->siblings;
    const Waypoint *landings = waypoint_of(work, item, LANDING);
    Waypoint *origins = waypoint_of(work, item, ORIGIN);
    Waypoint origin = waypoint_at(cursor_at(0, piece->segment_mcu), 0);
    Waypoint landing = waypoint_at(cursor_at(0, 0), 0);
    for (int first = 0; first < count; first += LANDINGS_AT_ONCE) {
        Waypoint loaded[LANDINGS_AT_ONCE]; /* or each step would wait for memory */
        UNROLLED for (int i = 0; i < LANDINGS_AT_ONCE; i++)
            loaded[i] = landings[MIN(first + i, count - 1)];
        UNROLLED for (int i = 0; i < LANDINGS_AT_ONCE; i++) {
            if (origin.pieces == landing.pieces) {
                Cursor at = cursor_along(origin, landing);
                at.position = 0;
                origin = waypoint_at(at, 0);
                landing = loaded[i];
            }
            if (first + i < count)
                origins[first + i] = origin;
            origin.pieces++;
        }
    }
}

INLINE Cursor proven_start(const Work *work, int piece) {
    Waypoint origin = *waypoint_of(work, piece, ORIGIN);
    int route = piece - origin.pieces;
    return cursor_along(origin, *waypoint_of(work, route, MIN(piece, route + LANDING) - route));
}

INLINE int clear_items(const Picture *p) {
    return kept_blocks(p) * BLOCK_SIDE;
}

INLINE void clear(const Work *work, int item) {
    Quad zeros = {{0}};
    SCRATCH(Quad, picture->coefficients)
    [item] = zeros;
}

INLINE int entropy_items(const Picture *p) {
    return p->piece_count;
}

INLINE void entropy(const Work *work, int item) {
    const Picture *p = work->picture;
    const Piece *piece = UPLOADED(Piece, picture->pieces) + item;
    Cursor at = piece->number ? proven_start(work, item)
                              : cursor_at(piece->segment_start, piece->segment_mcu);
    int end_mcu = MIN(piece->segment_mcu + p->segment_mcus, p->mcu_count);
    uint32_t likely_end = piece->segment_end;
    if (piece->number + 1 < piece->siblings) {
        Cursor next = proven_start(work, item + 1);
        end_mcu = MIN(end_mcu, next.mcu);
        likely_end = MIN(likely_end, next.position);
    }
    end_mcu = end_within(p->mcu_columns, p->mcu_rows, p->mcus_across, at.mcu, end_mcu);
    if (end_mcu == at.mcu)
        return;
    at.position += warm_cache(work, at.position, likely_end);
    at = read_mcus(work, at, piece->segment_end, end_mcu, true);
    if (at.irregular || at.mcu < end_mcu || at.position > piece->segment_end)
        leave_to_cpu(work);
}
