// SPDX-License-Identifier: MIT OR Apache-2.0
/* An ordinary MPI job: a halo exchange of argv[1] bytes, if any, then an 8-byte allreduce, for ever. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank, ranks, bytes = argc > 1 ? atoi(argv[1]) : 0;
	char *sent = calloc(1, bytes + 1), *received = calloc(1, bytes + 1);
	double own = 1, sum;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (long round = 0;; round++) {
		if (bytes)
			MPI_Sendrecv(sent, bytes, MPI_CHAR, (rank + 1) % ranks, 0, received, bytes, MPI_CHAR,
				     (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		MPI_Allreduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
		if (sum != ranks)
			MPI_Abort(MPI_COMM_WORLD, 1);
		if (rank == 0 && round == 100) {
			puts("starting the main loop");
			fflush(stdout);
		}
	}
}
