import java.nio.ByteBuffer

inline fun buffer(size: Int): ByteBuffer {
    return ByteBuffer.allocateDirect(size) // leaks
}
