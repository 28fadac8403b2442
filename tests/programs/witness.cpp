// For each line of input: works, leaks 4242 bytes through `new`, and says "done".
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <unistd.h>
#include <vector>

char *volatile sink;

namespace shop {

template <typename T> struct Cache {
    [[gnu::always_inline]] void remember(T size) { sink = new char[size]; }
    [[gnu::noipa]] void fill(const std::string &, T size) { remember(size); }
};

[[gnu::noipa]] void churn(int round) {
    std::map<int, std::vector<std::string>> orders;
    for (int i = 0; i < 20; i++)
        orders[i % 7].push_back(std::string(40 + i, 'x'));
    if (round % 10 == 0)
        sink = reinterpret_cast<char *>(new std::vector<int>(round + 1));
    if (round % 50 == 0)
        throw std::runtime_error("out of stock");
}

[[gnu::noipa]] void call(const std::function<void()> &job) {
    job();
    sink = nullptr;
}

} // namespace shop

int main() {
    write(1, "ready\n", 6);
    for (char c; read(0, &c, 1) == 1;) {
        shop::call([] { shop::Cache<int>().fill("key", 4242); });
        for (int round = 0; round < 200; round++) {
            try {
                shop::churn(round);
            } catch (const std::runtime_error &) {
            }
        }
        write(1, "done\n", 5);
    }
}
