// A network link with a latency. Usage: slow_link DEVICE SECONDS
//
// The program reads each packet that is routed to a TUN device, and delivers it that much later.
// slow_link.sh sets up the device and its routes.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { PACKETS = 512, NS_PER_SECOND = 1000000000 };

static struct Packet {
    long due_ns, bytes;
    char data[65536];
} queue[PACKETS];

static long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

int main(int count, char **words) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    if (count != 3) return 2;
    strncpy(request.ifr_name, words[1], IFNAMSIZ - 1);
    int device = open("/dev/net/tun", O_RDWR);
    if (device < 0 || ioctl(device, TUNSETIFF, &request)) return perror("/dev/net/tun"), 1;
    prctl(PR_SET_TIMERSLACK, 1);
    for (long delay_ns = atof(words[2]) * NS_PER_SECOND, taken = 0, delivered = 0;;) {
        struct Packet *oldest = &queue[delivered % PACKETS], *newest = &queue[taken % PACKETS];
        long left_ns = delivered < taken ? oldest->due_ns - now_ns() : NS_PER_SECOND;
        struct timespec timeout = {left_ns / NS_PER_SECOND, left_ns % NS_PER_SECOND};
        struct pollfd input = {device, taken - delivered < PACKETS ? POLLIN : 0, 0};
        if (left_ns <= 0) {
            if (write(device, oldest->data, oldest->bytes) < 0) return perror("write"), 1;
            delivered++;
        } else if (ppoll(&input, 1, &timeout, NULL) > 0) {
            newest->bytes = read(device, newest->data, sizeof newest->data);
            newest->due_ns = now_ns() + delay_ns;
            taken++;
        }
    }
}
