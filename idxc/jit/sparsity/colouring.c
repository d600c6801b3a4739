/* Gives each column in turn the least colour that no column in any of its rows has. */

#include <stdint.h>

/* The matrix is given both by rows and by columns. `colours` and `taken` start as -1. */
void idxc_colour(int64_t count, const int64_t *row_starts, const int64_t *columns,
                 const int64_t *column_starts, const int64_t *rows, int64_t *colours,
                 int64_t *taken) {
    for (int64_t column = 0; column < count; column++) {
        if (column_starts[column] == column_starts[column + 1]) continue;
        for (int64_t i = column_starts[column]; i < column_starts[column + 1]; i++)
            for (int64_t j = row_starts[rows[i]]; j < row_starts[rows[i] + 1]; j++)
                if (colours[columns[j]] >= 0) taken[colours[columns[j]]] = column;
        int64_t colour = 0;
        while (taken[colour] == column) colour++;
        colours[column] = colour;
    }
}
