// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * An ordinary MPI job: a halo exchange of argv[1] bytes, if any, then an 8-byte allreduce, for ever.
 * With $NAP_US a rank sleeps that long while it waits for the allreduce, where MPI would spin.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void allreduce(double *part, double *sum, int nap_us)
{
	MPI_Request request;
	int is_done = 0;

	if (!nap_us) {
		MPI_Allreduce(part, sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
		return;
	}
	MPI_Iallreduce(part, sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
	while (!is_done) {
		usleep(nap_us);
		MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
	}
}

int main(int argc, char **argv)
{
	int rank, ranks, bytes = argc > 1 ? atoi(argv[1]) : 0;
	char *sent = calloc(1, bytes + 1), *received = calloc(1, bytes + 1);
	int nap_us = getenv("NAP_US") ? atoi(getenv("NAP_US")) : 0;
	double own = 1, sum;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (long round = 0;; round++) {
		if (bytes)
			MPI_Sendrecv(sent, bytes, MPI_CHAR, (rank + 1) % ranks, 0, received, bytes, MPI_CHAR,
				     (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		allreduce(&own, &sum, nap_us);
		if (sum != ranks)
			MPI_Abort(MPI_COMM_WORLD, 1);
		if (rank == 0 && round == 100) {
			puts("starting the main loop");
			fflush(stdout);
		}
	}
}
